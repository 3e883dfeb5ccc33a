"""`why` on a saved record, with 5,000 modulefiles and a working directory of 100,000 files."""

import json
import os
import pwd
import re
import subprocess
from functools import partial
from pathlib import Path

from commands import measure_seconds
from harness import Metrics, build_failed_capture, create_temp_directory, run_interleaved, write_config

MODULE_COUNT = 5_000
FILE_COUNT = 100_000
MODULEFILE = """help([==[A package.]==])
local root = "{root}"
prepend_path("PATH", pathJoin(root, "bin"))
prepend_path("LD_LIBRARY_PATH", pathJoin(root, "lib"))
prepend_path("PYTHONPATH", pathJoin(root, "python"))
"""
#: Each job's log, and text of its fix.
ERRORS = {
    "command": ("slurm_script: line 2: solver: command not found", "module load"),
    "package": ("ModuleNotFoundError: No module named 'solver'", "module load"),
    "file": ("cat: train_lables.csv: No such file or directory", "train_labels.csv"),
}


def create_modules(directory: Path) -> None:
    for index in range(MODULE_COUNT):
        name = f"package{index // 5}/{index % 5}.0"
        root = directory / "software" / name
        (root / "bin").mkdir(parents=True)
        modulefile = directory / "modules" / f"{name}.lua"
        modulefile.parent.mkdir(parents=True, exist_ok=True)
        modulefile.write_text(MODULEFILE.format(root=root))
    (root / "bin/solver").touch(0o755)
    (root / "python").mkdir()
    (root / "python/solver.py").touch()


def measure() -> Metrics:
    with create_temp_directory() as directory:
        create_modules(directory)
        work_dir = directory / "work"
        work_dir.mkdir()
        for name in ["train_labels.csv", *(f"image_{index:06}.png" for index in range(FILE_COUNT))]:
            (work_dir / name).touch()
        jobherald = write_config(directory, top_level_keys=f'module_paths = ["{directory}/modules"]')
        implementations = {}
        for name, (error, expected) in ERRORS.items():
            log = work_dir / f"{name}.out"
            log.write_text(error + "\n")
            capture = build_failed_capture(0, pwd.getpwuid(os.geteuid()).pw_name, str(log))
            (directory / name).write_text(re.sub(r"WorkDir=\S+", f"WorkDir={work_dir}", capture))
            why = [*jobherald, "why", "--record", str(directory / name), "--json"]
            diagnosis = json.loads(subprocess.check_output(why))["diagnosis"]
            assert expected in json.dumps(diagnosis), f"{name}: no fix in {diagnosis}"
            implementations[name] = partial(measure_seconds, why)
        return run_interleaved(11, **implementations)
