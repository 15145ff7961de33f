"""Prints the licences of the crates that are linked into the packages, for the target triple that it is given."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path


def cargo(*arguments: str) -> str:
    return subprocess.run(["cargo", "--locked", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def main(triple: str) -> None:
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", f"--target={triple}")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}
    crates = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={triple}"))["packages"]

    # Many crates have the same text, which is then printed once.
    users: defaultdict[str, list[str]] = defaultdict(list)
    for crate in crates:
        # Our own crates have no source.
        if not crate["source"] or (crate["name"], f"v{crate['version']}") not in linked:
            continue
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        names = ("LICENSE", "LICENCE", "COPYING", "NOTICE", "UNLICENSE")
        texts = [file.read_text("utf-8") for file in files if file.is_file() and file.name.upper().startswith(names)]
        for text in texts or [f"Its package holds no licence file. Authors: {', '.join(crate['authors'])}"]:
            users[text.strip()].append(f"{crate['name']} {crate['version']} ({crate['license']})")

    print("sjoule contains Rust's standard library (MIT OR Apache-2.0), LLVM's libunwind")
    print("(Apache-2.0 WITH LLVM-exception) and the crates below.")
    for text, crates_with_it in users.items():
        print("", "=" * 80, *crates_with_it, "=" * 80, text, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
