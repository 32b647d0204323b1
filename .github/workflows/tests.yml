name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: ubuntu-24.04-arm, python: "3.13" }
          - { os: macos-15, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python3 app/start.py test --with-sshd
      # The tests skip what is missing, which here would hide the point of the job.
      - name: Require Apple's compiler, which the tests pass whole sources to
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: xcrun -sdk macosx metal --version
      - name: Require Metal
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: python3 app/start.py doctor --on metal
