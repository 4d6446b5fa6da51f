import pytest

from costmodels import units
from costmodels.errors import InputError


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_bytes, "70GiB", 70 * 2**30),
        (units.parse_bytes, " 1.1 gb ", 1_100_000_000),
        (units.parse_bytes, "2e3", 2000),
        (units.parse_bytes, 2**60 + 1, 2**60 + 1),
        (units.parse_seconds, "2us", 2e-6),
        (units.parse_seconds, "2 \u00b5s", 2e-6),
        (units.parse_seconds, "1.5min", 90),
        (units.parse_bandwidth, "3.35TB/s", 3.35e12),
        (units.parse_bandwidth, "3200Gbit/s", 400e9),
        (units.parse_bandwidth, "3200 GBIT/S", 400e9),
        (units.parse_bandwidth, "400Gb/s", 50e9),
        (units.parse_bandwidth, "400 Gbps", 50e9),
        (units.parse_bandwidth, "400 GBps", 400e9),
        (units.parse_bandwidth, "1GiB/s", 2**30),
        (units.parse_flops, "989TFLOP/s", 989e12),
        (units.parse_flops, "1.5 tflops", 1.5e12),
    ],
)
def test_parses(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("parse", [units.parse_bytes, units.parse_seconds, units.parse_bandwidth, units.parse_flops])
@pytest.mark.parametrize("bad", ["", "-1", "1,5", "nan", "1e999", "3 apples", "9" * 5000, -1, float("inf"), True, None])
def test_refuses(parse, bad):
    with pytest.raises(InputError, match="Expected"):
        parse(bad)


def test_lower_case_bandwidth_is_ambiguous():
    with pytest.raises(InputError, match="bits or bytes"):
        units.parse_bandwidth("400gb/s")


def test_formats():
    assert [units.format_bytes(n) for n in (0, 1023, 21.4 * 2**30, -2048)] == ["0 B", "1023 B", "21.4 GiB", "-2.0 KiB"]
    assert [units.format_seconds(s) for s in (0, 0.01234, 0.9999, 4321)] == ["0 s", "12.3 ms", "1 s", "4,321 s"]
    assert units.format_flops(989e12) == "989 TFLOP/s"
    assert units.format_bandwidth(3.35e12) == "3.35 TB/s"
