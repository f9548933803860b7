"""Bytes to text."""

from pathlib import Path

import pytest

from fedmq_shared.text import decoded

WESTERN = ["time,temp °C,state", "t,PM µg/m³,x", "time,Température,load", "Zeit;Größe;Höhe"]
OTHERS = ["время,температура,состояние", "时间,温度,状态"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]


def table(header, rows):
    return header + "\n" + "".join(f"{n},{n % 7}.25,1\n" for n in range(rows))


@pytest.mark.parametrize("rows", [1, 30, 3000])
@pytest.mark.parametrize(
    ("headers", "encodings"), [(WESTERN, ["cp1252"]), (WESTERN + OTHERS, UNICODE)]
)
def test_a_header_over_numbers_keeps_its_letters(headers, encodings, rows):
    for header in headers:
        text = table(header, rows)
        for encoding in encodings:
            content = text.replace("\n", "\r\n").encode(encoding)
            assert decoded(content, Path("log.csv")) == text, encoding


def test_a_code_page_is_never_assumed_in_silence(caplog):
    decoded(table(OTHERS[0], 30).encode(), Path("log.csv"))
    assert not caplog.text
    decoded(table(OTHERS[0], 30).encode("cp1251"), Path("log.csv"))
    assert "log.csv is read as cp1252" in caplog.text
