"""Writing the folders of Nikon, SkyScan and Waygate scanners."""

import numpy as np
import tifffile

#: Twelve views, and one that closes the turn.
FRAMES = np.random.default_rng(0).integers(9000, 40000, (13, 6, 20), "u2")
TURN = 30.0 * np.arange(12)
NIKON = """[XTekCT]
Name=pièce 2
InputSeparator=_
InputFolderName=
SrcToObject=50.5
SrcToDetector=202.0
DetectorPixelsX=20
DetectorPixelsY=6
DetectorPixelSizeX=0.4
DetectorPixelSizeY=0.4
DetectorOffsetX=0.0
DetectorOffsetY=0.2
CentreOfRotationTop=0.5
CentreOfRotationBottom=0.3
WhiteLevel=48000.0
Projections=12
InitialAngle=7.5
AngularStep=30.0
Units=mm
[CTPro]
Remark=100% dry; a=b
"""
SKYSCAN = """[System]
Scanner=SkyScan1173
Camera Pixel Size (um)=  50.0
[Acquisition]
Filename Prefix=pièce 2
Number Of Files=   13
Number Of Rows=    6
Number Of Columns=   20
Camera binning=4x4
Optical Axis (line)=    2
Object to Source (mm)=50.5
Camera to Source (mm)=202.0
Image Pixel Size (um)=  100.00
Reference Intensity=48000
Rotation Step (deg)=30.000
Rotation Direction=CC
Flat Field Correction=ON
Scanning Trajectory=ROUND
Number of connected scans=1
"""
WAYGATE = """[General]
Version-pca=2
[Geometry]
FDD=202.0
FOD=50.5
VoxelSizeX=0.1
VoxelSizeY=0.1
CalibValue=-0.75
cx=9.5
cy=3.0
Tilt=0.0
[CT]
NumberImages=12
RotationSector=360.0
[CalibValue]
NumberImages=18
[Image]
DimX=20
DimY=6
FreeRay=48000
[Multiscan]
Active=0
NrScans=4
[Helixscan]
Active=0
[Detector]
PixelsizeX=0.2
Binning=1
"""
#: Each header's text, its views' names, their first number, their degrees and the centre.
VENDORS = {
    "xtekct": (NIKON, "pièce 2_{:04}.tif", 1, -7.5 - TURN, 10.5),
    "log": (SKYSCAN, "pièce 2{:08}.tif", 0, TURN, None),
    "pca": (WAYGATE, "pièce 2{:05}.tif", 1, TURN, 8.75),
}


def scan(folder, suffix, *changes, frames=FRAMES, name=None):
    """Write a scan whose header has each (old, new) replaced, and return the header."""
    text, own, first, *_ = VENDORS[suffix]
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    for number, frame in enumerate(frames, first):
        path = folder / (name or own).format(number)
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, frame)
    header = folder / f"pièce 2.{suffix}"
    header.write_text(text, "utf-8")
    return header
