version: "2"

linters:
  default: standard
  enable:
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
  settings:
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    # misspell has no locale: the prose is British, and Go's own names are not.
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: exported
          arguments: [disable-stuttering-check]
        - name: package-comments
        - name: error-return
        - name: indent-error-flow
        - name: receiver-naming
  exclusions:
    rules:
      - linters: [errcheck]
        path: _test\.go$
        text: Close\w*` is not checked
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\(\)'
      - linters: [staticcheck]
        path: (_test\.go|^internal/testbed/.*)$
        text: "SA1019: .* exported only for verbline's own tests"

formatters:
  enable:
    - gofmt
    - goimports

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

run:
  allow-parallel-runners: true
