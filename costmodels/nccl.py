"""Reads the output of nccl-tests. See docs/calibration.md."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from costmodels.errors import InputError
from costmodels.files import read_text
from costmodels.hardware import MAX_DEVICES

LIMIT_BYTES = 64 * 2**20
MAX_ROWS = 20_000
MAX_PREFIXES = 16
# nccl-tests' programs, longest name first, and the collective that each one times if plans use it.
_PROGRAMS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "sendrecv": "send",
    **{name: name for name in ("broadcast", "hypercube", "scatter", "gather", "reduce")},
}
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all")
_USED = ("all_reduce", *_SHARDED, "send")

_LAUNCHER = re.compile(r"^\s*(?:\d+:(?=\s|#|$)|\[[^]\s]+\](?:<std(?:out|err)>)?:?)?\s*")  # of srun, MPICH or Open MPI
_BEFORE_HEADER = re.compile(
    r"^([^#\n]{1,200})#[ \t]*(?:nthread|collective test starting|size[ \t]+count[ \t]+type)", re.I | re.M
)
_TAG_IN_ROW = re.compile(r"\[\d+\]|\[[^]\s]+\]<std(?:out|err)>:")  # MPI tags each part of a row that is flushed
# HOST:PID:THREAD [DEVICE] NCCL ..., perhaps glued to the last cell that a row had printed.
_NCCL_MESSAGE = re.compile(
    r"(?:^|(?<=\s)(?!-1|N/A|0\D)|(?<=\s-1)|(?<=\sN/A)|(?<=\s0))\S+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL .*"
)
_ROW = re.compile(r"[^#\s]\S* \S+ (?:u?int\d+|half|float|double|bfloat16|fp?8\w+)(?: |$)")
_START_OF_ROW = re.compile(r"\d+(?: \d+(?: |$)|$)")
_REST_OF_ROW = re.compile(r"[\d.e+]+ \d+\.\d")  # a time and a bandwidth
_RANK = re.compile(
    r"#\s*rank\s+(\d{1,9})\s+(?:group\s+(\d+)\s+)?pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[.*?\]\s*(.*)", re.I
)
_SWEEP = re.compile(r"maxbytes\s+(\d{1,20})\s+step:\s*(\d{1,20})\s*\((factor|bytes)")


class _ResultLine(NamedTuple):
    line: int
    size: int
    reduces: bool | None  # None in the old format that does not say
    rooted: bool
    seconds: float  # out of place
    ratios: tuple[float, float]  # the least and the most that busbw / algbw can be


@dataclass(frozen=True)
class CollectiveSweep:
    """A sweep holds the times of one collective on one group, at several sizes."""

    place: str  # the file and the line
    kind: str
    ranks: range  # a log that lists no ranks tells their number only as exactly as it prints bandwidths
    hosts: tuple[int, ...]  # ranks on each machine, if it lists them
    gpus: frozenset[str]
    times: tuple[tuple[int, float], ...]  # bytes and seconds


@dataclass
class _Section:
    """A section is the part of a log that one run of a test program printed."""

    line: int
    program: str | None = None
    ranks: dict[int, tuple[str, str]] = field(default_factory=dict)
    columns: int | None = None
    extra_columns: int = 0  # after each of a row's two results, such as the times of single iterations
    sweep: tuple[int, int, bool] | None = None  # the largest size, the step, and whether that is a factor
    rows: list[_ResultLine] = field(default_factory=list)
    closed: bool = False


def read_log(path: Path) -> list[CollectiveSweep]:
    """Returns the log's sweeps of collectives that plans use. Others, such as broadcasts, are passed over."""
    sections = _sections(path)
    if not any(section.rows or section.program or section.ranks for section in sections):
        raise InputError(f"{path} has no rows of nccl-tests results. Give the output of a test like all_reduce_perf.")
    sweeps = []
    for section in sections:
        if section.rows or section.program or section.ranks:
            _check_complete(path, section, others_close=any(other.closed for other in sections))
            sweeps.append(_collective_sweep(path, section, alone=sum(bool(other.rows) for other in sections) == 1))
    if not (used := [sweep for sweep in sweeps if sweep.kind in _USED and sweep.times]):
        raise InputError(f"{path} times none of the collectives that plans use: {', '.join(_USED)}.")
    return used


def _prefixes(text: str) -> re.Pattern[str]:
    """Returns a pattern for whatever stands before the tests' headers, such as a host's name or a timestamp.

    Its words and numbers may change from line to line. Numbers alone are no prefix, since rows begin with them.
    """

    def pattern(prefix: str) -> str:
        parts = re.findall(r"(\d+)|([^\W\d]+)|(\s+)|(.)", prefix.lstrip())
        return "".join(
            r"\d+" if number else r"[^\W\d]+" if word else r"(?:\s+|$)" if space else re.escape(sign)
            for number, word, space, sign in parts
        )

    found = (match[1] for match in islice(_BEFORE_HEADER.finditer(text), MAX_ROWS) if re.search(r"[^\d\s]", match[1]))
    patterns = sorted(set(map(pattern, found)), key=lambda one: (-len(one), one))[:MAX_PREFIXES]
    return re.compile(rf"^\s*(?:{'|'.join(patterns)})")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line's number and text, without a launcher's prefix and NCCL's messages.

    A row is printed in parts, and is joined if messages came between them.
    """
    text = read_text(path, LIMIT_BYTES).replace("\ufeff", "")
    first, pending, prefixes = 0, "", _prefixes(text)
    for number, raw in enumerate(text.split("\n"), 1):
        line = " ".join(_LAUNCHER.sub("", prefixes.sub("", raw[:2000], 1), 1).split())
        line, interrupted = _NCCL_MESSAGE.subn("", line) if "NCCL" in line else (line, 0)
        if not (line := line if line.startswith("#") else " ".join(_TAG_IN_ROW.sub(" ", line).split())):
            continue
        if pending and not _REST_OF_ROW.match(line):
            yield first, pending
            pending = ""
        if not pending:
            first = number
        pending = f"{pending} {line}".strip()
        if not (interrupted and _ROW.match(pending.lower())):
            yield first, pending
            pending = ""
    if pending:
        yield first, pending


def _sections(path: Path) -> list[_Section]:
    sections, rows = [_Section(1)], 0
    for number, line in _lines(path):
        text, section = line.lower(), sections[-1]
        in_table = section.columns and not section.closed
        try:
            if (_ROW.match(text) and text[0].isdigit()) or (in_table and _START_OF_ROW.match(text)):
                if section.closed:
                    sections.append(section := _Section(number))
                rows += 1
                if rows > MAX_ROWS:
                    raise InputError(f"More than {MAX_ROWS:,} rows, the limit for a log.")
                cells = text.partition("#")[0].split()
                section.columns = section.columns or (len(cells) if 11 <= len(cells) <= 12 else 13)
                section.rows.append(_read_row(number, cells, section.columns, section.extra_columns))
            elif re.search(r"test (nccl|cuda) failure|out of bounds values ?: ?[1-9]", text):
                raise InputError(f"The test failed: {reprlib.repr(line)}. Run it again.")
            elif text.startswith("#"):
                _read_comment(sections, number, line, text)
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return sections


def _read_comment(sections: list[_Section], number: int, line: str, text: str) -> None:
    starting = re.match(r"# ?collective test starting: ?(\S*)", text)
    rank, sweep, header = _RANK.match(line), _SWEEP.search(text), re.match(r"# ?size count type", text)
    section = sections[-1]
    if (starting and section.program) or (section.rows and (starting or rank or sweep or header)):
        sections.append(section := _Section(number))
    if starting:
        section.line, section.program = number, _collective_named_in(starting[1]) or starting[1]
    elif rank:
        if int(rank[2] or 0):
            raise InputError("The ranks are split into several groups. Run the test without NCCL_TESTS_SPLIT.")
        if int(rank[1]) != len(section.ranks):
            raise InputError(f"Rank {rank[1]} stands where rank {len(section.ranks)} should. Lines are lost or mixed.")
        section.ranks[int(rank[1])] = rank[3].lower(), " ".join(rank[4].split())
    elif sweep:
        section.sweep = int(sweep[1]), int(sweep[2]), sweep[3] == "factor"
    elif header:
        between = re.search(r" busbw \S+ (.*?)\S+ algbw ", text)
        section.extra_columns = len(between[1].split()) if between else 0
        section.columns = 11 + ("redop" in text) + ("root" in text) + 2 * section.extra_columns
    elif section.sweep and (reduced := re.search(r"reducing maxbytes to (\d{1,20})", text)):
        section.sweep = int(reduced[1]), *section.sweep[1:]
    elif re.match(r"# ?(avg bus bandwidth|out of bounds values|collective test concluded)", text):
        section.closed = True


def _collective_named_in(text: str) -> str | None:
    squeezed = re.sub(r"[^a-z]", "", text.lower().replace("all2all", "alltoall"))
    return next((kind for name, kind in _PROGRAMS.items() if name in squeezed), None)


def _read_row(number: int, cells: list[str], columns: int, extra_columns: int) -> _ResultLine:
    if len(cells) == columns + 2 and re.fullmatch(r"\d{4}-\d\d-\d\d", cells[-2]):
        cells = cells[:-2]  # a timestamp
    if len(cells) != columns:
        cause = "It is cut off" if len(cells) < columns else "Other output is mixed into it"
        raise InputError(f"The row has {len(cells)} of {columns} columns. {cause}; save the whole output again.")
    width = 4 + extra_columns
    size, labels = int(_number(cells[0])), cells[3 : -2 * width]
    least, most, times = 0.0, math.inf, []
    for *timings, wrong in (cells[-2 * width :][:4], cells[-width:][:4]):
        time, algbw, busbw = map(_number, timings)
        # Old versions print the largest rounding error here, as in 2e-07.
        if wrong != "n/a" and _number(wrong) >= 1:
            raise InputError(f"The test found {wrong} wrong results, so its times mean nothing. Run it again.")
        in_time, in_algbw, in_busbw = map(_rounding, timings)
        if size and (not time or abs(size / time / 1e3 - algbw) > in_algbw + algbw * (0.01 + in_time / time)):
            raise InputError(f"{size:,} bytes in {time:g} us are not the {algbw:g} GB/s that the row states.")
        if algbw > in_algbw:
            least = max(least, (busbw - in_busbw) / (algbw + in_algbw))
            most = min(most, (busbw + in_busbw) / (algbw - in_algbw))
        times.append(time * 1e-6)
    reduces = next((label != "none" for label in labels if label.isalpha()), None)
    return _ResultLine(number, size, reduces, any(label.isdigit() for label in labels), times[0], (least, most))


def _number(cell: str) -> float:
    try:
        if 0 <= (value := float(cell)) < 1e18:
            return value
    except ValueError:
        pass
    raise InputError(f"Expected a number that is not negative, not {reprlib.repr(cell)}.")


def _rounding(cell: str) -> float:
    """Returns a little over half of the last printed digit. Columns have a fixed width, so large numbers have fewer."""
    digits, _, power = cell.partition("e")
    return 0.501 * 10.0 ** min(max(int(power or 0) - len(digits.partition(".")[2]), -2), 18)


def _check_complete(path: Path, section: _Section, others_close: bool) -> None:
    """Refuses a test that is cut off. An excerpt is fine, unless the log shows that more was to come."""
    if not section.rows:
        raise InputError(f"{path}, line {section.line}: This test has no results. The log is cut off, or it failed.")
    last, cause = section.rows[-1], ""
    if section.sweep:
        largest, step, is_factor = section.sweep
        if (last.size * step if is_factor else last.size + step) <= largest:
            cause = f"at {last.size:,} bytes of the {largest:,} that it announces"
    elif others_close:
        cause = "without the closing lines that the others have"
    if cause and not section.closed:
        raise InputError(f"{path}, line {last.line}: The test stops {cause}. The log is cut off, or the test failed.")


def _collective_sweep(path: Path, section: _Section, alone: bool) -> CollectiveSweep:
    first = section.rows[0]
    place, listed = f"{path}, line {first.line}", len(section.ranks)
    ranks = range(listed, listed + 1) if listed else range(2, MAX_DEVICES + 1)
    kind = (
        section.program
        or (_collective_named_in(path.name) if alone else None)
        or _inferred_collective(place, section.rows, ranks)
    )
    if listed == 1 and kind in _USED:
        raise InputError(f"{place}: The test ran on one GPU, which says nothing about links. Run it on two or more.")
    for row in section.rows if kind in _USED else ():
        if not (fitting := _consistent_ranks(kind, ranks, row)):
            group = f"the {listed} ranks that are listed" if listed else "the ranks that the other rows imply"
            raise InputError(
                f"{path}, line {row.line}: busbw is {sum(row.ratios) / 2:.3g} times algbw, which does not fit {kind} "
                f"on {group}. Lines are lost or mixed, or the collective is misnamed."
            )
        ranks = fitting
    hosts = Counter(host for host, _ in section.ranks.values())
    gpus = frozenset(gpu for _, gpu in section.ranks.values() if gpu)
    times = tuple((row.size, row.seconds) for row in section.rows if row.size)
    return CollectiveSweep(place, kind, ranks, tuple(hosts.values()), gpus, times)


def _consistent_ranks(kind: str, ranks: range, row: _ResultLine) -> range:
    """Returns the group sizes n in `ranks` that give the row's busbw / algbw.

    That ratio is 2 (n-1) / n for an all-reduce, 1 for a send, and otherwise (n-1) / n.
    """
    least, most = row.ratios
    if kind == "send":
        return ranks if least <= 1 <= most else range(0)
    passes = 2 if kind == "all_reduce" else 1
    fewest, largest = (1 / (1 - ratio / passes) if ratio < passes else 2.0 * MAX_DEVICES for ratio in (least, most))
    return range(max(ranks.start, math.ceil(fewest)), min(ranks.stop, math.floor(largest) + 1))


def _inferred_collective(place: str, rows: list[_ResultLine], ranks: range) -> str:
    """Returns the collective of a test that names none, judged by its most precise row."""
    row = min(rows, key=lambda row: row.ratios[1] - row.ratios[0])
    if row.rooted:
        return "rooted"
    reduces = {"all_reduce": True, "reduce_scatter": True, "all_gather": False, "all_to_all": False}
    kinds = [kind for kind in _USED if _consistent_ranks(kind, ranks, row)]
    kinds = [kind for kind in kinds if reduces.get(kind, bool(row.reduces)) == bool(row.reduces)]
    if len(kinds) == 1:
        return kinds[0]
    if not kinds:
        raise InputError(f"{place}: The ratio of busbw to algbw fits no collective on these ranks. Lines are lost.")
    raise InputError(
        f"{place}: The log names no collective, and its figures fit {' and '.join(kinds)} alike. Give each test a file "
        "with the collective in its name, as in all_gather.log, alltoall.log or sendrecv.log."
    )
