import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scan_files import contents, write, write_tiffs
from xraygrad import ct

DEGREES = np.arange(24) * 7.25 - 20


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    scan = write(tmp_path_factory.mktemp("angles") / "scan.h5", theta=None)

    def read(text, encoding="utf-8"):
        scan.with_name("list.csv").write_bytes(text.encode(encoding))
        return np.degrees(ct.open_scan(scan, angles=scan.with_name("list.csv")).angles)

    return read


def lines(form, values=DEGREES):
    return "".join(form.format(k=k, a=a) + "\n" for k, a in enumerate(values))


def shuffled(form):
    order = np.random.default_rng(3).permutation(24)
    rows = (form.format(line=line, k=k, n=k + 1, a=DEGREES[k]) for line, k in enumerate(order))
    return "".join(row + "\n" for row in rows)


@given(
    title=st.sampled_from(["", "Scan 12, taken 2024-03-01\n\n", "# 24 views; 0.5 s each\n"]),
    table=st.sampled_from(
        [
            ("", "{a:g}"),
            ("theta\n", " {a:.3f} "),
            ("Winkel (°)\n", "{a:.4e}"),
            ("", "{k};{a:.2f}"),
            ("Nr;Zeit;Winkel [Grad]\n", "{k};{k}.5;{a:g};"),
            ("file\tangle\n", "p{k}.tif\t{a:g}°"),
            ("index angle time\n", "{k}   {a:.2f}   {k}.25"),
            ("", '"{k}","{a:.2f}"'),
        ]
    ),
    decimal=st.sampled_from(".,"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
@settings(max_examples=300)
def test_a_list_reads_the_same_however_it_was_saved(read, title, table, decimal, ending, encoding):
    text = title + table[0] + lines(table[1]).replace(".", decimal).replace(",tif", ".tif") + "\n"
    np.testing.assert_allclose(read(text.replace("\n", ending), encoding), DEGREES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (", ".join(map(str, DEGREES)), DEGREES),
        (str(DEGREES), DEGREES),
        (lines("{k},{a}"), DEGREES),
        ("angle (rad)\n" + lines("{a}", np.radians(DEGREES)), DEGREES),
        (lines("{a}", np.radians(DEGREES)), DEGREES),
        ("angle,index\n" + lines("{a},{k}", range(0, 168, 7)), range(0, 168, 7)),
        ("angle, degrees\n" + lines("{a}").replace(".", ","), DEGREES),
        (lines("{k},5"), np.arange(24) + 0.5),
        ("index,angle\n" + lines("{k},{a}", range(0, 168, 7)), range(0, 168, 7)),
    ],
)
def test_other_shapes_of_list(read, text, expected):
    np.testing.assert_allclose(read(text), expected, atol=1e-12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", ["{a}°", "{a}º", "{a}\xa0°", "{k};\xa0{a}"])
def test_a_list_with_no_words_is_decoded_as_it_was_saved(read, form, encoding):
    np.testing.assert_allclose(read(lines(form), encoding), DEGREES)


@pytest.mark.parametrize("encoding", ["shift_jis", "cp1251", "gbk"])
def test_a_title_in_another_script_does_not_matter(read, encoding):
    np.testing.assert_allclose(read("Угол\n" + lines("{a}"), encoding), DEGREES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("PK\3\4\0\0", "not a text list"),
        (lines("{a}", DEGREES[1:]), "lists 23 angles, in lines 1 to 23, but there are 24 views"),
        (lines("{k},{a}", range(0, 168, 7)), "'1,7' may be a decimal number, or an index"),
        (lines("{a};{k}.5"), "head the right column 'angle'"),
        (lines("{k};{a}").replace("16.25", "n/a"), "line 6 has 'n/a'"),
        (lines("{a}").replace("16.25", "nan"), "line 6, 'nan', is not one"),
        ("index,angle\n" + lines("{k},"), "headed 'index'"),
        (lines("{a},{k}", range(0, 168, 7)), "'7,1' may be a decimal number"),
        (shuffled("{k},{n}5"), "may be a decimal number, or an index"),
        ("index;angle\n" + lines("{k};{a}").replace("67.0", "(67)"), r"line 14 has '\(67\)'"),
        (shuffled("p{k}.tif,{a}"), "not those of the views"),
        ("frame;angle\n" + shuffled("{k};{a}").replace("\n7;", "\n8;"), "repeats a number"),
        ("no;frame;angle\n" + shuffled("{line};{k};{a}"), "in different orders"),
        ("degrees\n" + lines("{a}", np.radians(DEGREES)), "spans only"),
    ],
)
def test_an_unclear_list_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ct.ScanError, match=f"list.csv.*{message}"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        shuffled("{k},{a}"),
        shuffled("{n} {a}"),
        shuffled("{k:.18e} {a:.18e}"),
        lines("p{k}.tif,{a:e},fine"),
        ",angle\n" + shuffled("{k},{a}"),
        ",Frame no.,theta\n" + shuffled("{line},{n}0,{a}"),
        "angle;Index;state\n" + shuffled("{a};{k};ok"),
        "frame,angle,counts\n" + shuffled("{k},{a},{line}"),
        lines('"p{k}.tif","{a}"'),
        lines("'p{k}.tif', '{a}'"),
        "file,angle,remark\n" + lines("p{k}.tif,{a},fine"),
        lines("p_{k} {a} fine"),
    ],
)
def test_a_column_of_indices_gives_the_order_and_text_is_passed_over(read, text):
    np.testing.assert_allclose(read(text), DEGREES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiffs(tmp_path_factory.mktemp("views"), contents())


@pytest.mark.parametrize(
    "text",
    [
        shuffled("proj_{k}.tif,{a}"),
        shuffled("{a} proj_{k}.tif"),
        shuffled('"PROJ_{k}.TIF","{a}"'),
        "file,angle,remark\n" + shuffled('proj_{k},{a},"good, sharp"'),
        "nr;file;angle\n" + shuffled("{line};D:\\my scans\\proj_{k}.tif;{a}"),
        "flat_0.tif,0\n" + shuffled("raw/proj_{k}.tif,{a}") + "flat_1.tif,0\n",
    ],
)
def test_a_column_of_file_names_pairs_the_angles_with_the_views(folder, text):
    (folder / "angles.txt").write_text(text)
    np.testing.assert_allclose(np.degrees(ct.open_scan(folder).angles), DEGREES)


def test_a_view_that_is_named_twice_is_refused(folder):
    (folder / "angles.txt").write_text(lines("proj_{k}.tif,{a}").replace("_8.", "_7."))
    with pytest.raises(ct.ScanError, match="not those of the views, one each"):
        ct.open_scan(folder)
