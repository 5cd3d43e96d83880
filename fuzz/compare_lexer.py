#!/usr/bin/env python3
"""Holds the lexer against Postgres's own scanner: of each text that Postgres takes, tokens and values must agree.

    pip install pglast && fuzz/compare_lexer.py [COUNT]

The texts are the SQL files of the repository, the lexer's fuzzing corpus, and COUNT seeded random ones.
"""

import json
import pathlib
import random
import subprocess
import sys
import tempfile

from pglast import parser

ROOT = pathlib.Path(__file__).resolve().parent.parent
PIECES = (
    r"""' ' ' '' " " "" \ \\ \' $$ $a$ $1 $ e' E' b' x' n' U&' u&" uescape '!' !0041 \0041 \+000041 \u00e9 \101 \x4
    \ud83d\ude00 \d83d\de00 /* */ -- + - * / < > = ! @ # % ^ & | ` ? ~ : :: := => . .. , ; ( ) [ ] { 0 1 07 1_0 0x1F 0o7
    0b1 1e 1e5 1. .5 e _ a Ab é select""".split()
    + [" ", " ", "\n", "\r", "\t", "\f", "\v", "x" * 62]
)
KINDS = {"SCONST": "String", "USCONST": "String", "BCONST": "BitString", "XCONST": "BitString", "PARAM": "Parameter"}


def texts(count):
    files = [*ROOT.glob("tests/**/*.sql"), *ROOT.glob("src/**/*.sql"), *ROOT.glob("fuzz/corpus/lexer/*")]
    yield from (path.read_bytes().decode(errors="ignore").replace("\0", "") for path in files)
    choose = random.Random(1)
    for _ in range(count):
        body = "".join(choose.choices(PIECES, k=choose.randint(1, 9)))
        yield choose.choice(["{}", "{}", "{}", "'{}'", "E'{}'", "U&'{}'", 'U&"{}"', "$a${}$a$"]).format(body)


def our_tokens(all_texts):
    with tempfile.NamedTemporaryFile() as file:
        file.write("\0".join(all_texts).encode())
        file.flush()
        (program,) = ROOT.glob("fuzz/target/*/release/tokens")
        output = subprocess.run([program, "-detect_leaks=0", file.name], capture_output=True, check=True).stdout
    return map(json.loads, output.splitlines())


def their_value(spelling):
    """The value of one string or name, or None if Postgres does not read it as one."""
    try:
        tree = json.loads(parser.parse_sql_json(f"SELECT {spelling}"))
        node = tree["stmts"][0]["stmt"]["SelectStmt"]["targetList"][0]["ResTarget"]["val"]
        value = node["A_Const"]["sval"] if "A_Const" in node else node["ColumnRef"]["fields"][0]["String"]
        return value.get("sval", "").encode().hex()
    except (parser.ParseError, KeyError, UnicodeDecodeError):
        return None


def difference(text, ours, theirs):
    if ours is None:
        return "rejected"
    raw = text.encode()
    ours = [(len(raw[:start].decode()), raw[start:end].decode(), kind, value) for start, end, kind, value in ours]
    ours = [token for token in ours if token[1] != ";"]
    theirs = [token for token in theirs if token.name not in ("SQL_COMMENT", "C_COMMENT", "ASCII_59")][::-1]
    for start, spelling, kind, value in ours:
        covered = []
        while theirs and theirs[-1].start < start + len(spelling):
            covered.append(theirs.pop())
        names = [token.name for token in covered]
        if not covered or covered[0].start != start or names[1:] not in ([], ["UESCAPE", "SCONST"]):
            return f"{spelling!r} is {names}"
        if (kind if kind in KINDS.values() else None) != KINDS.get(names[0]):
            return f"{spelling!r} is {names}, not {kind}"
        if kind in ("String", "QuotedName") or names == ["IDENT"]:
            if their_value(spelling) not in (None, value):
                return f"{spelling!r} means {their_value(spelling)}, not {value}"
    return f"{theirs[-1]} is missing" if theirs else None


def main():
    all_texts = list(texts(int(sys.argv[1]) if len(sys.argv) > 1 else 300_000))
    compared = differing = 0
    for text, ours in zip(all_texts, our_tokens(all_texts), strict=True):
        try:
            theirs = parser.scan(text)
        except (parser.ParseError, UnicodeDecodeError):
            continue
        compared += 1
        if found := difference(text, ours, theirs):
            differing += 1
            print(f"{text[:200]!r}: {found}")
    print(f"Postgres takes {compared} of {len(all_texts)} texts; {differing} of them differ")
    return differing > 0


if __name__ == "__main__":
    sys.exit(main())
