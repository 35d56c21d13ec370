"""Repair a distorted peptide backbone by gradient descent on a tape."""

import numpy as np
import warp as wp

import xraygrad as xg

# region book:example
ATOMS = 18  # N, Cα and C of six residues
chain = np.arange(ATOMS)
pairs, triples, quads = (np.lib.stride_tricks.sliding_window_view(chain, n) for n in (2, 3, 4))
bonds, angles = xg.Topology(pairs, ATOMS), xg.Topology(triples, ATOMS)
peptides = xg.Topology(quads[1::3], ATOMS)  # Cα, C, N, Cα
lengths = wp.array(np.resize([1.458, 1.525, 1.329], len(pairs)), dtype=float)
bends = wp.array(np.resize([111.2, 116.2, 121.7], len(triples)), dtype=float)

zigzag = np.c_[1.2 * chain, 0.8 * (chain % 2), 0 * chain]
distorted = zigzag + np.random.default_rng(1).normal(0, [0.15, 0.15, 0.4], zigzag.shape)
xyz = wp.array(distorted, dtype=wp.vec3, requires_grad=True)


@wp.kernel
def descend(xyz: wp.array[wp.vec3], grad: wp.array[wp.vec3], velocity: wp.array[wp.vec3]):
    k = wp.tid()
    velocity[k] = 0.9 * velocity[k] - 1e-4 * grad[k]
    xyz[k] += velocity[k]


def twist():
    """How far the worst peptide bond is from trans, in degrees."""
    return 180 - np.degrees(np.abs(xg.dihedral_angles(xyz, peptides).numpy())).min()


before, velocity, one = twist(), wp.zeros(ATOMS, dtype=wp.vec3), wp.ones(1)
for _ in range(300):
    with wp.Tape() as tape:
        losses = [
            xg.bond_nll(xyz, bonds, lengths, 0.02),
            xg.angle_nll(xyz, angles, bends, 2.0),
            xg.omega_nll(xyz, peptides, 5.0, False),
        ]
    tape.backward(grads=dict.fromkeys(losses, one))
    wp.launch(descend, ATOMS, [xyz, xyz.grad, velocity])
    tape.zero()

stretch = np.linalg.norm(np.diff(xyz.numpy(), axis=0), axis=1) - lengths.numpy()
print(f"worst twist {before:.1f}° → {twist():.2f}°, worst bond {np.abs(stretch).max():.4f} Å off")
# endregion book:example
assert before > 20
assert twist() < 0.5
assert np.abs(stretch).max() < 1e-3
