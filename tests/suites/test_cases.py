from pathlib import Path

import pytest

from autosolve import InputError
from autosolve.suites.cases import MAX_CASES, Case, read_suite
from autosolve.suites.expressions import Expression

LINE = 'megatron t5-large 2,4 1024 512 "min(8*n, 20)" 0.34'
CASES = [Case("megatron", "t5-large", 1024, 512, gpus, batch, "0.34") for gpus, batch in ((2, 16), (4, 20))]


@pytest.fixture
def read(tmp_path):
    def call(text, devices=8):
        (tmp_path / "suite.cfg").write_bytes(text.encode())
        return read_suite(tmp_path / "suite.cfg", devices)

    return call


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("16*n", [16, 32, 128]),
        ("min((n+1)*8, 56)", [16, 24, 56]),
        ("16 if n<=2 else 10*n", [16, 16, 80]),
        ("2 if n==1 else 5 if n!=8 else max(3, 4, n-1)", [2, 5, 7]),
        ("7 if 1 < n < 8 else -n % 5", [4, 7, 2]),
        ("n > 1 and 8/(n-1) // 1 or 3", [3, 8, 1]),
        ("0.1*N*30 + int(n/3) + (not n-1)", [4, 6, 26]),
        ("2**n * 2**-1", [1, 2, 128]),
    ],
)
def test_an_expression_means_what_it_does_in_python(text, values):
    assert [Expression(text).at(n) for n in (1, 2, 8)] == values


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff# it's a comment\r\n\r\n  {LINE}  # and one more\r\n",
        "MEGATRON\tt5-large\t'2, 4, 2'\t\"1024\"\t512\tmin\\(8*n,20\\)\t.340",
        LINE.replace(" 1024 ", "\xa01024\xa0"),
        LINE.replace("2,4", "2\x1c,4"),  # white space to `re`, but not to `int`
        f"{LINE}\n{LINE}",
    ],
)
def test_ordinary_variations_read_the_same(read, text):
    assert read(text) == CASES


def test_pow2_stops_at_the_clusters_size(read):
    assert [case.gpus for case in read("autosolve gpt2 pow2 8 0 n 0", devices=12)] == [1, 2, 4, 8]


def test_checkpointing_has_one_spelling(read):
    cases = read("\n".join(f"eager gpt2 1 8 0 1 {word}" for word in ("0.0", "none", "1", "Full", "selective", "0.50")))
    assert [case.checkpointing for case in cases] == ["0", "full", "selective", "0.5"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eager gpt2 1 8 0 4", "6 words"),
        ("eager gpt2 1 8 0 min(n, 4) 0", "quotes around"),
        ('eager gpt2 1 8 0 "n 0', "No closing quotation"),
        ("megatrn gpt2 1 8 0 4 0", "Nearest: megatron"),
        ("eager '' 1 8 0 4 0", "MODEL"),
        ("eager a\x1bb 1 8 0 4 0", "MODEL"),
        ("eager gpt2 2,0 8 0 4 0", "GPUS has '0'"),
        ("eager gpt2 1 -8 0 4 0", "SEQ_LEN"),
        ("eager gpt2 1 8 \u00b2 4 0", "DEC_SEQ_LEN"),
        ("eager gpt2 1 8 0 4 1.5", "CKPT"),
        ("eager gpt2 1 8 0 4 nan", "CKPT"),
        ("eager gpt2 2,3 8 0 n/2 0", "for n=3: it is 3/2"),
        ("eager gpt2 2,1 8 0 n-1 0", "for n=1: it is 0"),
        ("eager gpt2 1 8 0 8//(n-1) 0", "divides by zero"),
        ("eager gpt2 1 8 0 9**9**9**9 0", "exponent"),
        ("eager gpt2 1 8 0 (9**60)**60 0", "too large"),
        ("eager gpt2 1 8 0 1e999 0", "too large"),
        ("eager gpt2 1 8 0 min(n) 0", "two arguments"),
        ("eager gpt2 1 8 0 16n 0", "no expression"),
        ("eager gpt2 1 8 0 '1 if n else m' 0", "may hold only"),
        ("eager gpt2 1 8 0 n.real 0", "may hold only"),
        pytest.param(f"eager gpt2 1 8 0 {'-' * 300}n 0", "200 characters", id="long expression"),
        pytest.param("x" * 3000, "2,000 characters", id="long line"),
    ],
)
def test_a_malformed_line_is_named_by_its_number(read, line, message):
    with pytest.raises(InputError, match=r"suite\.cfg, line 3: ") as caught:
        read(f"# a comment\n{LINE}\n{line}\n")
    assert message in str(caught.value)


def test_an_expression_is_never_run(read, tmp_path):
    with pytest.raises(InputError, match="may hold only"):
        read(f"eager gpt2 1 8 0 \"open('{tmp_path}/made', 'w').write('x')\" 0")
    assert not (tmp_path / "made").exists()


def test_every_malformed_line_is_reported_at_once(read):
    with pytest.raises(InputError, match=r"(?s)line 1: .*line 3: "):
        read(f"a\n{LINE}\nb")


def test_empty_and_huge_suites_are_refused(read):
    with pytest.raises(InputError, match="no cases"):
        read("# nothing\n")
    counts = ",".join(map(str, range(1, 401)))
    with pytest.raises(InputError, match=f"{MAX_CASES:,} cases"):
        read("\n".join(f"eager gpt2 {counts} {seq} 0 1 0" for seq in range(30)))


def test_the_shipped_suite_gives_each_mode_the_same_batch():
    cases = read_suite(Path(__file__).parents[2] / "examples/v100.cfg", 8)
    assert len({case.model for case in cases}) == 7
    assert len({(case.model, case.gpus, case.batch) for case in cases}) == 7 * 4
