"""Fixes that rest on probes of real files. Each job's script is run by bash, and its record is a capture."""

import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support.host import CURRENT_USER, build_hung_mount_command, use_mount_namespace
from support.installation import get_user_options, run_watch_once
from support.records import build_capture

PRELUDE = """
set -e
create_file() { mkdir -p "$(dirname "$1")"; printf '%b\\n' "$2" >"$1"; }
create_program() { create_file "$1" '#!/bin/sh'; chmod +x "$1"; }
"""
LUA_MODULE = """
create_program ~/sw/1.9/bin/seqtool; create_program ~/sw/1.19/bin/seqtool
for version in 1.9 1.19; do
    create_file ~/modules/SeqKit/$version.lua \
        "local root = pathJoin('$HOME/sw', myModuleVersion())\\nprepend_path('PATH', pathJoin(root, 'bin'))"
done
"""
HIERARCHY = """
create_file ~/modules/gcc/12.lua "prepend_path('MODULEPATH', '$HOME/gcc-modules')"
create_file ~/sw/lib/libsolve.so.3
create_file ~/gcc-modules/solver/3 "#%Module\\nset root $HOME/sw\\nprepend-path LD_LIBRARY_PATH \\$root/lib"
"""
CONDA = """
mkdir -p ~/forge/conda-meta ~/forge/envs/rnaseq/conda-meta; create_file ~/forge/etc/profile.d/conda.sh
create_program ~/forge/envs/rnaseq/bin/seqtool
"""
LIBRARY_ERROR = "echo 'a: error while loading shared libraries: libsolve.so.3: cannot open shared object file'"
UNKNOWN_MODULE = "echo 'ERROR: Unable to locate a modulefile for {}'"
HEADER_MODULE = """
create_file ~/sw/include/solve/solve.h; create_file ~/sw/lib/libsolve.a
create_file ~/modules/solver/3.lua \
    "prepend_path('CPATH', '$HOME/sw/include')\\nprepend_path('LIBRARY_PATH', '$HOME/sw/lib')"
"""
READ_COLUMN = """
create_file fit.py 'import csv, sys\\nprint(next(csv.DictReader(open(sys.argv[1])))["dose"])'
"""
READ_NUMBERS = """create_file fit.py 'print([float(line.split(",")[0]) for line in open("a.csv")])'\n"""
READ_JSON = """create_file fit.py 'import json\\njson.load(open("a.json"))["rate"]'\n"""

#: The shell commands that create the files, the job's script, and the expected text. `~` is the home directory.
FIXES = {
    "command typo": ("create_program ~/.local/bin/seqtool", "seqtol", "write `seqtool` in place of `seqtol`"),
    "command in ~/.local/bin": ("create_program ~/.local/bin/seqtool", "seqtool", 'export PATH=~/.local/bin:"$PATH"'),
    "command in directory": ("create_program seqtool", "seqtool", "Write `./seqtool`"),
    "lua module": (LUA_MODULE, "seqtool", "module load SeqKit/1.19"),
    "tcl module in hierarchy": (HIERARCHY, LIBRARY_ERROR, "module load gcc/12 solver/3"),
    "module name": (LUA_MODULE, UNKNOWN_MODULE.format("seqkit/1.9"), "module load SeqKit/1.9"),
    "module version": (LUA_MODULE, UNKNOWN_MODULE.format("SeqKit/2"), "`SeqKit/1.19` and `SeqKit/1.9`"),
    "module prerequisite": (HIERARCHY, UNKNOWN_MODULE.format("solver"), "module load gcc/12 solver/3"),
    "conda environment": (CONDA, "seqtool", "conda activate ~/forge/envs/rnaseq"),
    "conda name": (
        CONDA,
        "echo 'EnvironmentNameNotFound: Could not find conda environment: rna-seq'",
        "conda activate ~/forge/envs/rnaseq",
    ),
    "conda setup": (CONDA, "conda activate rnaseq", "source ~/forge/etc/profile.d/conda.sh"),
    "venv": (
        "create_file .venv/pyvenv.cfg; create_file .venv/lib/python3.11/site-packages/seqlib/__init__.py",
        "python3 -c 'import seqlib'",
        "source ~/project/.venv/bin/activate",
    ),
    "own package": ("create_file src/seqlib/__init__.py", "python3 -c 'import seqlib'", "PYTHONPATH=~/project/src"),
    "own library": ("create_file build/lib/libsolve.so.3", LIBRARY_ERROR, "LD_LIBRARY_PATH=~/project/build/lib"),
    "r package": (
        "create_file ~/R/x86_64-library/4.2/seqr/DESCRIPTION",
        "echo \"Error in library(seqr) : there is no package called 'seqr'\"",
        "`seqr` is in `~/R/x86_64-library/4.2`",
    ),
    "shadowing": (
        "create_file random.py; create_file train.py 'import random; random.shuffle([])'",
        "python3 train.py",
        "Rename `~/project/random.py`",
    ),
    "self-import": (
        "create_file seqlib.py 'import seqlib\\nseqlib.fit()'",
        "python3 seqlib.py",
        "Rename `~/project/seqlib.py`",
    ),
    "other python version": (
        "create_file ~/.local/lib/python3.6/site-packages/seqlib.py",
        "python3 -c 'import seqlib'",
        "Only the Python version that this path names",
    ),
    "command under home": ("create_program ~/tools/seq/bin/seqtool", "seqtool", "PATH=~/tools/seq/bin"),
    "unloadable module": (
        HIERARCHY,
        "echo 'Lmod has detected the following error: These module(s) or extension(s) exist but\n"
        'cannot be loaded as requested: "solver"\'',
        "module load gcc/12 solver/3",
    ),
    "file typo": ("create_file data/labels.csv", "cat data/lables.csv", "write `data/labels.csv`"),
    "case": ("create_file Data/a.csv", "cat data/a.csv", "`~/project/Data/a.csv` exists, and differs only in upper"),
    "compressed": ("create_file reads.fq.gz", "cat reads.fq", "gunzip -k ~/project/reads.fq.gz"),
    "other directory": ("create_file input/a.csv", "cat a.csv", "another directory: `~/project/input/a.csv`"),
    "missing parent": ("", "touch a/b/c", "mkdir -p ~/project/a/b"),
    "quoted command": ("", "touch 'a;b c/d.txt'", "mkdir -p '~/project/a;b c'"),
    "dangling link": ("ln -s /purged/ref.fa ref.fa", "cat ref.fa", "symbolic link to `/purged/ref.fa`"),
    "literal tilde": ("create_file ~/a.csv", "cat '~/a.csv'", "Write the path in full: `~/a.csv`"),
    "working directory": ("", "cat a.csv", "the working directory, `~/project`"),
    "not executable": ("create_file run.sh", "./run.sh", "chmod +x ~/project/run.sh"),
    "header in module": (
        HEADER_MODULE,
        "echo 'a.c:1:10: fatal error: solve/solve.h: No such file or directory'",
        "module load solver/3",
    ),
    "linked library in module": (HEADER_MODULE, "echo '/usr/bin/ld: cannot find -lsolve'", "module load solver/3"),
    "own perl module": ("create_file lib/Lab/Gff.pm", "perl -e 'use Lab::Gff'", "PERL5LIB=~/project/lib"),
    "python package typo": ("create_file helpers.py", "python3 -c 'import Helpers'", "write `helpers` in place of"),
    "standard module typo": ("", "python3 -c 'import argprase'", "write `argparse` in place of"),
    "r package typo": (
        "create_file ~/R/x86_64-library/4.2/DESeq2/DESCRIPTION",
        "echo \"Error in library(deseq2) : there is no package called 'deseq2'\"",
        "write `DESeq2` in place of `deseq2`",
    ),
    "pattern extension": ("create_file in/a.fastq.gz", "cat in/*.fq.gz", "write `*.fastq.gz` in place of `*.fq.gz`"),
    "pattern directory": ("create_file reads/a.fq", "cat Reads/*.fq", "write `reads` in place of `Reads`"),
    "pattern without match": ("create_file in/a.bam", "cat in/*.fq", "1 other file, such as `a.bam`"),
    "header line": (READ_NUMBERS + r"create_file a.csv 'dose,n\n1,2'", "python3 fit.py", "probably a header"),
    "missing value": (READ_NUMBERS + r"create_file a.csv '1,2\nNA,3'", "python3 fit.py", "Line 2 of `~/project/a.csv`"),
    "json comma": (READ_JSON + r"""create_file a.json '{"a": 1,\n}'""", "python3 fit.py", "bracket on line 2"),
    "json key": (READ_JSON + """create_file a.json '{"Rate": 1}'""", "python3 fit.py", "write `Rate` in place of"),
    "empty input": (READ_JSON + "touch a.json", "python3 fit.py", "`~/project/a.json` is empty"),
    "error page": (READ_JSON + "create_file a.json '<html>'", "python3 fit.py", "is an HTML page"),
    "path only in the source": (
        """create_file genes.txt; create_file a.pl 'open(F, "<", "Genes.txt") or die "Cannot open: $!";'""",
        "perl a.pl",
        "write `genes.txt` in place of `Genes.txt`",
    ),
    "r directory of another computer": (
        "",
        r"""printf 'Error in setwd("C:/Users/a") :\n  cannot change working directory\nExecution halted\n'""",
        "belongs to another computer",
    ),
    "perl source line": ("create_file a.pl 'print 1 / 0;'", "perl a.pl", "Line 1 of `a.pl` is now `print 1 / 0;`"),
}
#: The same, for fixes that need the text of the job's script.
SCRIPT_FIXES = {
    "column case": (READ_COLUMN + r"create_file a.csv 'id,Dose\n1,2'", "python3 fit.py a.csv", "write `Dose` in place"),
    "column separator": (READ_COLUMN + r"create_file a.tsv 'id\tdose\n1\t2'", "python3 fit.py a.tsv", "by tabs"),
    "other columns": (READ_COLUMN + r"create_file a.csv 'id,mg\n1,2'", "F=a.csv\npython3 fit.py $F", "`id` and `mg`"),
    "option typo": (
        r"""create_file fit.py 'import argparse\np = argparse.ArgumentParser()\n'
        echo 'p.add_argument("--max-steps"); p.parse_args()' >>fit.py""",
        "python3 fit.py --max_steps 3",
        "write `--max-steps` in place of `--max_steps`",
    ),
    "environment variable": (
        """create_file fit.py 'import os; os.environ["seed"]'""",
        "seed=1\npython3 fit.py",
        "Put `export` before the assignment on line 2",
    ),
    "archive without gzip": ("touch a; tar cf a.tar.gz a", "tar xzf a.tar.gz\nfalse", "not compressed with gzip"),
    "list with crlf": (
        r"touch s1.fq; printf 's1\r\n' >ids.txt",
        "while read id; do gzip $id.fq; done <ids.txt",
        "reads `~/project/ids.txt`, which has Windows line endings",
    ),
    "substitution with crlf": (
        r"touch s1.fq; printf 's1\r\n' >ids.txt",
        "id=$(sed -n 1p ids.txt)\nwc $id.fq",
        "reads `~/project/ids.txt`, which has Windows line endings",
    ),
    "moved venv": (
        "python3 -m venv --without-pip old; touch $(echo old/lib/*/site-packages)/seqlib.py; mv old venv",
        "source venv/bin/activate\npython3 -c 'import seqlib'",
        "that venv was created as `~/project/old`",
    ),
}
#: The same, with text that would be wrong advice.
NON_FIXES = {
    "unrelated command": (LUA_MODULE + CONDA, "zzqxv", "module load"),
    "other program": ("create_program ~/bin/blastp", "blastn", "blastp"),
    "other sample": ("create_file sample_2.fq", "cat sample_1.fq", "sample_2"),
    "other run": ("create_file run6/model.pt", "cat run7/model.pt", "run6"),
    "missing input directory": ("", "cat data/a.csv", "mkdir -p ~"),
    "other format": ("create_file in/a.bam", "cat in/*.sam", "in place of"),
    "key that the file has": (
        """create_file a.json '{"rate": 1, "Rate": 2}'; create_file fit.py 'open("a.json"); {}["rate"]'""",
        "python3 fit.py",
        "a.json` has",
    ),
    "own module": (
        "create_file seqlib.py; create_file train.py 'import seqlib; seqlib.fit()'",
        "python3 train.py",
        "Rename",
    ),
}


class Project:
    """A user's home and working directory, and a watcher that may quote their files."""

    def __init__(self, installation, sink, user=CURRENT_USER):
        self.installation = installation
        self.sink = sink
        self.user = user
        self.home = installation.directory
        self.directory = self.home / "project"
        self.directory.mkdir()
        shutil.chown(self.directory, user)
        self.configure()

    def configure(self, quote_logs=True, **tables):
        defaults = {"logs": {"min_uid": 0}, "module_paths": [str(self.home / "modules")]}
        notifier = {"sink": self.sink.settings | {"quote_logs": quote_logs}}
        self.installation.configure(notifier=notifier, rule=[{"on": "failed", "notify": "sink"}], **defaults | tables)

    def run_shell(self, *arguments, **options):
        env = {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        return subprocess.run(["bash", *arguments], cwd=self.directory, env=env, **options)

    def create_files(self, commands):
        self.run_shell("-c", PRELUDE + commands, check=True)

    def run_job(self, script, job=1, **fields):
        """Returns the job's capture."""
        log = self.directory / f"slurm-{job}.out"
        (self.home / "slurm_script").write_text(script + "\n")
        with log.open("w") as output:
            self.run_shell(self.home / "slurm_script", stdout=output, stderr=output, **get_user_options(self.user))
        shutil.chown(log, self.user)
        capture = build_capture(job, user=self.user, log=log, exit="1:0", script=self.directory / "job.sh", **fields)
        return capture.replace("/scratch/lab", str(self.directory))

    def explain_script(self, body):
        """Like `explain_job`, for a job whose script file has not changed since its submission."""
        script = "#!/bin/bash\n" + body
        (self.directory / "job.sh").write_text(script)
        return self.explain_job(script, submitted=datetime.now(UTC) + timedelta(days=2))

    def explain_job(self, script, user=None, **fields):
        """Returns the findings, the hint and the commands."""
        self.installation.append(self.run_job(script, **fields))
        [event] = self.installation.run_json("why", "--record", self.installation.capture, user=user)
        diagnosis = event["diagnosis"]
        findings = [finding["text"] for finding in diagnosis.get("findings", [])]
        return "\n".join([*findings, diagnosis["hint"], *diagnosis.get("commands", [])]).replace(str(self.home), "~")


@pytest.fixture
def project(installation, sink):
    return Project(installation, sink)


@pytest.fixture
def alice_project(installation, sink, users):
    return Project(installation, sink, "alice")


@pytest.mark.parametrize(("files", "script", "expected"), FIXES.values(), ids=FIXES)
def test_fix_states_what_the_files_show(project, files, script, expected):
    project.create_files(files)
    assert expected in project.explain_job(script)


@pytest.mark.parametrize(("files", "script", "expected"), SCRIPT_FIXES.values(), ids=SCRIPT_FIXES)
def test_fix_combines_the_script_and_the_files(project, files, script, expected):
    project.create_files(files)
    assert expected in project.explain_script(script)


@pytest.mark.parametrize(("files", "script", "forbidden"), NON_FIXES.values(), ids=NON_FIXES)
def test_no_advice_without_evidence(project, files, script, forbidden):
    project.create_files(files)
    assert forbidden not in project.explain_job(script)


def test_spider_cache_replaces_the_listing_of_modulefiles(project):
    project.create_files(
        "create_program ~/sw/bin/seqtool; create_file ~/deep/SeqKit/1.lua; create_file ~/core/gcc/12.lua"
    )
    cache = (Path(__file__).parents[1] / "fixtures/spiderT.lua").read_text()
    (project.home / "spiderT.lua").write_text(cache.replace("/site", str(project.home)))
    project.configure(module_paths=[str(project.home / "spiderT.lua")])
    assert "module load gcc/12 SeqKit/1" in project.explain_job("seqtool")


def test_modulefile_is_not_executed_and_fifo_is_not_read(project):
    project.create_files(
        LUA_MODULE + "create_file ~/modules/a/1 '#%Module\\nexec touch ~/ran'; mkfifo ~/modules/a/2.lua"
    )
    assert "module load SeqKit/1.19" in project.explain_job("seqtool")
    assert not (project.home / "ran").exists()


def test_secret_in_a_file_name_is_masked(project):
    project.create_files("ln -s /purged/token=abcd1234efgh5678 ref.fa")
    text = project.explain_job("cat ref.fa")
    assert "symbolic link" in text
    assert "abcd1234" not in text


def test_watcher_sends_the_fix_to_its_own_user(project):
    project.create_files(LUA_MODULE)
    run_watch_once(project.installation, project.run_job("seqtool"))
    assert project.sink.events[0]["diagnosis"]["commands"] == ["module load SeqKit/1.19"]


def test_tasks_of_an_array_share_their_probes(project):
    project.create_files(LUA_MODULE)
    captures = [project.run_job("seqtool", job, array=(1, job)) for job in range(1, 6)]
    result = run_watch_once(project.installation, *captures, env={"JOBHERALD_LOG": "debug"})
    assert result.stderr.count("ModuleContentProbe") == 1
    assert [event["diagnosis"]["commands"] for event in project.sink.events] == [["module load SeqKit/1.19"]] * 5


@pytest.mark.root
def test_public_text_has_no_finding(alice_project):
    alice_project.configure(quote_logs=False)
    alice_project.create_files("create_file private_labels.csv")
    assert "private_labels" in alice_project.explain_job("cat private_lables.csv")
    run_watch_once(alice_project.installation)
    assert alice_project.sink.events[0]["diagnosis"]["cause"] == "file-not-found"
    assert "private_la" not in str(alice_project.sink.events)


@pytest.mark.root
def test_probe_has_only_the_owners_rights(alice_project):
    alice_project.create_files("create_file closed/a.csv; chmod 700 closed")
    assert "closed" not in alice_project.explain_job("cat a.csv")


@pytest.mark.root
def test_no_probe_runs_if_logs_are_not_read(alice_project):
    alice_project.configure(logs={"read": False})
    alice_project.create_files("create_file labels.csv")
    assert "labels.csv" not in alice_project.explain_job("cat lables.csv")


@pytest.mark.root
@pytest.mark.parametrize(
    ("mode", "script", "expected"),
    [("755", "touch shared/b.txt", "create files in"), ("750", "cat shared/a.txt", "enter")],
)
def test_denial_names_the_owner_and_the_mode(alice_project, mode, script, expected):
    alice_project.create_files(f"create_file shared/a.txt; chown bob:bob shared; chmod {mode} shared")
    text = alice_project.explain_job(script)
    assert f"not {expected} `~/project/shared`: its owner is `bob`, its group `bob` and its mode `{mode}`" in text
    assert "chmod" not in text


@pytest.mark.root
@pytest.mark.parametrize(
    ("options", "expected"), [("size=1m", "is full: 1M of 1M used"), ("nr_inodes=2", "is out of inodes: 2 of 2")]
)
def test_full_file_system_is_measured(project, options, expected):
    project.create_files("mkdir scratch")
    scratch = project.directory / "scratch"
    use_mount_namespace(
        project.installation, f"mount -t tmpfs -o {options} none {scratch}", f"fallocate -l 1M {scratch}/a"
    )
    error = "echo \"dd: error writing 'scratch/b.pt': No space left on device\""
    assert f"`~/project/scratch` {expected}" in project.explain_job(error)


@pytest.mark.root
def test_hung_probe_costs_only_its_finding(project):
    project.create_files(CONDA)
    project.configure(module_paths=[str(project.home / "site/hung")])
    use_mount_namespace(project.installation, build_hung_mount_command(project.home / "site/hung"))
    assert "conda activate ~/forge/envs/rnaseq" in project.explain_job("seqtool")
