name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    container: python:3.12-bookworm # Debian, since Ubuntu's chromium is a snap
    timeout-minutes: 90
    env:
      HF_HOME: /tmp/huggingface
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/cache@v4
        with:
          path: /tmp/huggingface
          key: weights-${{ hashFiles('tests/support.py') }}
      - run: .ci/run
