# Copy to .github/workflows/benchmarks.yml, and replace OWNER with the account that holds pytest-alma.
# It assumes that your project's `test` extra includes pytest-alma and the backends that you use.
name: benchmarks

on:
  # No `paths` filter here: a required check whose workflow is filtered out stays pending for ever.
  pull_request:
    # Any label starts the gate again. A job that skipped other labels would replace a failed check with a passing one.
    types: [opened, synchronize, reopened, labeled, unlabeled]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      # For the comment. A fork's token never gets this, and its summary page still shows the result.
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          # For the merge base, and the Alma-Accept lines in the pull request's commits.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        # Editable, so that the gate can import your package from the other commit.
        run: python -m pip install -e ".[test]"
      - uses: OWNER/pytest-alma@main
        with:
          ignore: |
            docs/
            *.md

  nightly:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: python -m pip install -e ".[test]"
      - uses: actions/cache/restore@v4
        with:
          path: alma-history
          key: alma-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: alma-history-
      - name: Sweep
        # Tests that name no conversions of their own get the whole catalogue.
        run: >-
          pytest --alma-only -o 'alma_conversions=*' --alma-fail-on-error=false --alma-report
          --alma-output="alma-history/$GITHUB_SHA.json"
      - name: Draw the trends
        if: ${{ !cancelled() }}
        run: pytest-alma report alma-history/*.json --output=alma/report.html
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: alma-history
          key: alma-history-${{ github.run_id }}-${{ github.run_attempt }}
      # On GitHub Enterprise Server, use v3 and leave out `overwrite`.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: alma-nightly
          path: alma/
          overwrite: true
