"""Time and peak memory from a text file to training windows, beside reading the file's lines.

    python benchmarks/text_sizes.py

Each size runs in a fresh process. Memory is what the process gained after its imports.
"""

import json
import multiprocessing
import resource
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from quadroute.report.table import Table, print_table
from quadroute.text.builtin import builtin_documents
from quadroute.text.corpus import load_corpus

CASES = [("text.txt", 10**5), ("text.txt", 5 * 10**7), ("text.txt", 5 * 10**8), ("rows.jsonl", 5 * 10**8)]


def write(path, size):
    pieces = [document.text[:4000] for document in builtin_documents() if document.text[:4000].strip()]
    if path.suffix == ".jsonl":
        pieces = [json.dumps({"text": piece}) + "\n" for piece in pieces]
    with path.open("wb") as file:
        for piece in cycle([piece.encode() for piece in pieces]):
            if file.tell() >= size:
                return
            file.write(piece)


def measure(path):
    started = time.perf_counter()
    with path.open(encoding="utf-8") as file:
        sum(1 for _ in file)
    read, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    load_corpus(path, vocab_size=2048, context=64, batch=32, steps=400)
    return (
        read - started,
        time.perf_counter() - read,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
    )


def seconds_for_help():
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "quadroute", "--help"], capture_output=True, check=True)
    return time.perf_counter() - started


def main():
    rows = []
    with TemporaryDirectory() as folder:
        for name, size in CASES:
            write(path := Path(folder, name), size)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                read, load, kilobytes = pool.apply(measure, (path,))
            rows.append([name, f"{size / 1e6:g}", f"{read:.2f}", f"{load:.2f}", f"{kilobytes / 1e3:.0f}"])
    print_table(Table(["file", "MB", "reading lines, s", "to windows, s", "memory, MB"], rows))
    print(f"quadroute --help: {sorted(seconds_for_help() for _ in range(5))[2]:.2f} s")


if __name__ == "__main__":
    main()
