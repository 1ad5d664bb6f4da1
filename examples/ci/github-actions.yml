# Copy to .github/workflows/benchmarks.yml.
# It assumes that your project's `test` extra includes pytest-alma and the backends that you use.
name: benchmarks

on:
  pull_request:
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
    steps:
      - uses: actions/checkout@v4
        with:
          # HEAD is the pull request merged into its target, and HEAD^1 is that target.
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        # Editable, so that the gate can import your package from the other commit.
        run: python -m pip install -e ".[test]"
      - name: Compare with the target branch
        # --alma-report also writes the job's summary page.
        run: >-
          pytest --alma-only --alma-against=HEAD^1 --alma-report
          --alma-output=alma/comment.md --alma-output=alma/report.html --alma-output=alma/results.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: alma
          path: alma/
          overwrite: true

  # A job of its own, so that the pull request's code never runs beside a token that can write.
  # A fork's token cannot comment; its summary page still shows the result.
  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: alma
      - name: Post the summary
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
        run: gh pr comment "$PULL_REQUEST" --body-file comment.md --edit-last --create-if-none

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
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: alma-nightly
          path: alma/
          overwrite: true
