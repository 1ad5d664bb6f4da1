name: pytest-alma
description: Fail a pull request that makes a PyTorch model slower or worse, and show the figures in a comment.

inputs:
  args:
    description: Further arguments for pytest, one on each line and without quotes.
    default: ""
  against:
    description: The git ref to compare with. The default is the merge base with the pull request's target.
    default: ""
  build:
    description: A shell command that builds the other commit's checkout, for a project with compiled code.
    default: ""
  share:
    description: Globs, one on each line, of untracked paths that the other commit's tests use in place. They can write there.
    default: ""
  measure-all:
    description: Whether to time the benchmarks too that used nothing that the change touches.
    default: "false"
  ignore:
    description: Git pathspecs, one on each line. A change that touches only such files passes without being measured.
    default: ""
  accept-label:
    description: The label that accepts every item of a pull request.
    default: alma-accept
  comment:
    description: Whether to keep a comment on the pull request. The job's token must be able to write to pull requests.
    default: "true"

outputs:
  reports:
    description: The folder with report.html, results.json and comment.md.
    value: ${{ runner.temp }}/alma

# Values reach the scripts only as variables. Written into a script, a branch's name could run as a command.
runs:
  using: composite
  steps:
    - name: Gate
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.args }}
        AGAINST: ${{ inputs.against }}
        AGAINST_BUILD: ${{ inputs.build }}
        SHARED_PATHS: ${{ inputs.share }}
        MEASURE_ALL: ${{ inputs.measure-all }}
        IGNORE: ${{ inputs.ignore }}
        LABEL: ${{ inputs.accept-label }}
      run: |
        out="$RUNNER_TEMP/alma"
        rm -rf "$out" && mkdir "$out"
        comment() { printf '## pytest-alma: %s\n\n<!-- pytest-alma -->\n' "$1" >"$out/comment.md"; }
        # pytest replaces this. Without it, the last run's comment would still stand after a crash.
        comment "the run ended without a report, so see its log"
        trap 'cat "$out/comment.md" >>"$GITHUB_STEP_SUMMARY"' EXIT

        if [ -z "$AGAINST" ] && [ -z "$GITHUB_BASE_REF" ]; then
          echo "::error::This run is not for a pull request. Name a commit with the input 'against'."
          exit 2
        elif [ "$GITHUB_EVENT_NAME" = pull_request_target ]; then
          echo "::error::pull_request_target checks out the target, not the change. Run this on pull_request."
          exit 2
        elif [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          echo "::error::The merge base and Alma-Accept lines need the history. Give the checkout 'fetch-depth: 0'."
          exit 2
        fi
        ref="${AGAINST:-origin/$GITHUB_BASE_REF...}"

        others=()
        while read -r path; do [ -z "$path" ] || others+=(":(top,exclude)$path"); done <<<"$IGNORE"
        if [ ${#others[@]} -gt 0 ] && git diff --quiet "$ref" -- ':(top)' "${others[@]}"; then
          comment "only ignored files changed, so nothing was measured"
          touch "$out/skipped"
          exit 0
        fi

        options=(--alma-only --alma-against="$ref" --alma-same-tests --alma-report)
        for file in comment.md report.html results.json; do options+=(--alma-output="$out/$file"); done
        [ -z "$AGAINST_BUILD" ] || options+=(--alma-against-build="$AGAINST_BUILD")
        [ "$MEASURE_ALL" != true ] || options+=(--alma-measure-all)
        while read -r path; do [ -z "$path" ] || options+=(--alma-share="$path"); done <<<"$SHARED_PATHS"
        while read -r argument; do [ -z "$argument" ] || options+=("$argument"); done <<<"$ARGUMENTS"
        labelled=$(jq 'any(.pull_request.labels[]?; .name == env.LABEL)' "$GITHUB_EVENT_PATH")
        [ "$labelled" = false ] || options+=('--alma-accept=*')

        status=0
        GITHUB_STEP_SUMMARY='' pytest "${options[@]}" || status=$?
        if [ "$labelled" = true ]; then
          report=$(<"$out/comment.md")
          printf '%s\n\nThe label %s accepts every item.\n%s\n' \
            "${report%%$'\n'*}" "\`$LABEL\`" "${report#*$'\n'}" >"$out/comment.md"
        fi
        exit "$status"

    # Enterprise Server has only v3, and github.com fails any job that so much as names that version.
    - name: Keep the reports
      if: ${{ !cancelled() && (github.server_url == 'https://github.com' || endsWith(github.server_url, '.ghe.com')) }}
      # The gate's own step decides the check, also when the storage is full.
      continue-on-error: true
      uses: actions/upload-artifact@v4
      with:
        name: alma-${{ github.job }}-${{ strategy.job-index }}
        path: ${{ runner.temp }}/alma/
        overwrite: true

    - name: Comment
      if: ${{ !cancelled() && inputs.comment == 'true' && github.event_name == 'pull_request' }}
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        GH_ENTERPRISE_TOKEN: ${{ github.token }}
        MATRIX: ${{ toJSON(matrix) }}
        MATRIX_INDEX: ${{ strategy.job-index }}
      run: |
        out="$RUNNER_TEMP/alma"
        if [ "$(jq -r .pull_request.head.repo.full_name "$GITHUB_EVENT_PATH")" != "$GITHUB_REPOSITORY" ]; then
          echo "::notice::The token of a pull request from a fork cannot comment. The job's summary has the report."
          exit 0
        fi
        # The gate's own step decides the check, so a comment that is refused only warns.
        trap 'echo "::warning::Could not comment. Does the job have the permission pull-requests: write?"; exit 0' ERR

        # Each job has a comment of its own.
        job=$(jq -rn '[env.GITHUB_WORKFLOW, env.GITHUB_JOB, env.MATRIX_INDEX] | map(@uri) | join("/")')
        export MARKER="<!-- pytest-alma -->"$'\n'"<!-- $job -->"
        leg=$(jq -r '. // {} | map(tostring) | join(", ")' <<<"$MATRIX")
        run="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
        {
          sed '$d' "$out/comment.md"
          printf 'From [%s](%s).\n\n%s\n' "\`$GITHUB_JOB${leg:+ ($leg)}\`" "$run" "$MARKER"
        } >"$RUNNER_TEMP/alma-comment.md"

        export GH_HOST="${GITHUB_SERVER_URL#*://}"
        issues="repos/$GITHUB_REPOSITORY/issues"
        number=$(jq .pull_request.number "$GITHUB_EVENT_PATH")
        gh api --paginate "$issues/$number/comments?per_page=100" >"$RUNNER_TEMP/alma-comments.json"
        ours='.user.login == "github-actions[bot]" and (.body | contains(env.MARKER))'
        id=$(jq -s "[.[][] | select($ours)] | last | .id // empty" "$RUNNER_TEMP/alma-comments.json")
        if [ -n "$id" ]; then
          gh api --silent --method PATCH "$issues/comments/$id" --field "body=@$RUNNER_TEMP/alma-comment.md"
        elif [ ! -e "$out/skipped" ]; then
          gh api --silent --method POST "$issues/$number/comments" --field "body=@$RUNNER_TEMP/alma-comment.md"
        fi
