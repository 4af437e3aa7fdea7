version: "2"

linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
  settings:
    # These hold the layers of docs/architecture.md. Tests may reach further.
    depguard:
      rules:
        any-link:
          files: ["**/internal/{stream,path,message,rma,progress,buffer,due,wire,fifo,spin}/*.go", "!$test"]
          deny:
            - {pkg: github.com/verbline/verbline/internal/link, desc: it must work over any link}
            - &rdma {pkg: github.com/verbline/verbline/rdma, desc: only internal/link/rc and the handshake use a device}
            - &verbs {pkg: github.com/verbline/verbline/internal/verbs, desc: only package rdma calls the driver}
            - &engine {pkg: github.com/verbline/verbline/internal/engine, desc: only package conn is above the engine}
            - &handshake {pkg: github.com/verbline/verbline/internal/handshake, desc: only package conn conducts handshakes}
        below-messages:
          files: ["**/internal/{stream,path,rma,progress,buffer,due,wire,fifo,spin}/*.go", "**/internal/link/**", "!$test"]
          deny:
            - {pkg: github.com/verbline/verbline/internal/message, desc: imports point down}
            - {pkg: github.com/verbline/verbline/internal/rma, desc: imports point down}
            - {pkg: github.com/verbline/verbline/internal/path, desc: imports point down}
            - *verbs
            - *engine
            - *handshake
        messages:
          files: ["**/internal/message/*.go", "!$test"]
          deny:
            - {pkg: github.com/verbline/verbline/internal/rma, desc: imports point down}
            - {pkg: github.com/verbline/verbline/internal/path, desc: imports point down}
        public-parts:
          files: ["**/{rdma,eager,rendezvous,internal/verbs}/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - C
            - golang.org/x/sys
            - github.com/verbline/verbline/internal/card
            - github.com/verbline/verbline/internal/fifo
            - github.com/verbline/verbline/internal/hint
            - github.com/verbline/verbline/internal/known
            - github.com/verbline/verbline/internal/ports
            - github.com/verbline/verbline/internal/pages
            - github.com/verbline/verbline/internal/rnr
            - github.com/verbline/verbline/internal/size
            - github.com/verbline/verbline/internal/verbs
        below-the-stream:
          files: ["**/internal/{buffer,due,wire,fifo,spin}/*.go", "!$test"]
          deny:
            - {pkg: github.com/verbline/verbline/internal/stream, desc: imports point down}
            - {pkg: github.com/verbline/verbline/internal/progress, desc: imports point down}
        any-polled-link:
          files: ["**/internal/{engine,link,link/tcp}/*.go", "!$test"]
          deny:
            - {pkg: github.com/verbline/verbline/internal/link/rc, desc: a polled link is known only by its interfaces}
            - *rdma
            - *verbs
            - *handshake
        handshake:
          files: ["**/internal/handshake/*.go", "!$test"]
          deny: [*engine, *verbs]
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
