from tailrace.cli import run

run()
