"""The `--demo` of photos.py and robots.py: trains twice, kills the second run, resumes it, and compares."""

import subprocess
import sys


def compare_runs(script, folder, kill_after, options=()):
    """`kill_after` is a line that the script prints. Its last line must hold a hash of the weights."""

    def run(work, threads, kill_after=None):
        command = [sys.executable, script, *options, f"--work={folder / work}", f"--threads={threads}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if line.strip() == kill_after:
                    process.kill()
                    return print(f"{work}: killed after it {kill_after}")
                if not line.startswith("saved"):
                    print(f"{work}: {line}", end="")
        if process.returncode:
            raise SystemExit(f"The run {work} failed.")
        return line

    whole = run("whole", 2)
    run("cut", 2, kill_after)
    if run("cut", 3) != whole:
        raise SystemExit("The weights differ.")
    print("The weights are the same, bit for bit.")
