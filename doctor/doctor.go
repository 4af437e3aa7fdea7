package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/rdma"
)

// The checks, in their order.
const (
	checkSettings    = "settings"
	checkLibraries   = "libraries"
	checkDevices     = "devices"
	checkPermissions = "permissions"
	checkProviders   = "providers"
	checkPorts       = "ports"
	checkAddresses   = "addresses"
	checkMTU         = "mtu"
	checkMemory      = "memory"
	checkLoopback    = "loopback"
	checkSharing     = "sharing"

	checkTCP      = "tcp"
	checkHello    = "hello"
	checkPeerRDMA = "peer_rdma"
	checkRoute    = "route"
	checkConnect  = "connect"
	checkProof    = "proof"
	checkRails    = "rails"
)

// pathTimeout replaces the program's own, which under RequireRDMA is 30 s unless it is set.
const pathTimeout = 2 * time.Second

// Run checks what a [conn.Transport] with cfg would find on this host, and moves
// checked data through each usable port: inline, eagerly, by rendezvous, in place, and
// by Put and Get. It warns of each way that fell back to a slower one. It also tries
// shared memory, which has no bearing on [Report.OK].
//
// Unless peer is empty, it then tests the path to that HOST:PORT, where
// "verbline pingpong --listen" or any other verbline listener must be. That
// listener sees a connection that sends nothing. Between hosts with several ports it sees
// more of them, since each rail is proved by itself; a dead or slow one is a warning.
//
// Run changes nothing on either host. Each of its waits is bounded, and ends
// with ctx. Call it as the user, and under the limits, of the program in question.
func Run(ctx context.Context, cfg conn.Config, peer string) Report {
	e := exam{cfg: cfg, lagMargin: usualLagMargin, machine: machine{
		os: runtime.GOOS, root: os.DirFS("/"), access: access, load: verbs.System, host: rdma.System(),
		transport: conn.NewTransport,
	}}
	if ctx == nil {
		e.fail(checkSettings, "", badSetting(), "the program called doctor.Run with a nil context")
		return Report{Findings: e.findings}
	}
	return e.run(ctx, peer)
}

func (e *exam) run(ctx context.Context, peer string) Report {
	if !e.settings() {
		return Report{Findings: e.findings}
	}
	ports := e.survey()
	works := e.loopback(ctx, ports)
	if works {
		e.downgradeFailures()
	}
	e.sharing(ctx)
	if peer != "" {
		works = e.path(ctx, peer, ports) && works
	}
	return Report{OK: works, Findings: e.findings}
}

// A machine is what the survey looks at.
type machine struct {
	os     string
	root   fs.FS
	access func(path string) error // It opens a device file as the libraries would.
	load   func() (verbs.Driver, error)
	host   *rdma.Host

	transport func(conn.Config) (*conn.Transport, error) // It makes one on host.
}

func access(path string) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return file.Close()
}

// An exam is the state of one call to Run.
type exam struct {
	machine
	cfg      conn.Config
	ownMode  conn.Mode // The program has this mode, which cfg no longer shows.
	selector rdma.Selector
	limits   verbs.Memory
	cards    map[string]card.Report // These are the devices whose rings have been measured.
	findings []Finding

	lagMargin time.Duration
}

func (e *exam) pass(check, subject, format string, args ...any) {
	e.findings = append(e.findings, Finding{Check: check, Subject: subject, Status: Passed, Summary: fmt.Sprintf(format, args...)})
}

func (e *exam) skip(why string, checks ...string) {
	for _, check := range checks {
		e.findings = append(e.findings, Finding{Check: check, Status: Skipped, Summary: why})
	}
}

func (e *exam) warn(check, subject string, d diagnosis, summary string) {
	e.findings = append(e.findings, Finding{check, subject, Warning, d.cause, summary, d.remedies})
}

func (e *exam) fail(check, subject string, d diagnosis, summary string) {
	e.findings = append(e.findings, Finding{check, subject, Failed, d.cause, summary, d.remedies})
}

// downgradeFailures turns failures into warnings once a port has worked, since many
// hosts have another port with no cable in it.
func (e *exam) downgradeFailures() {
	for i := range e.findings {
		if e.findings[i].Status == Failed {
			e.findings[i].Status = Warning
		}
	}
}

// settings reports whether a Transport can be made at all, and readies e.cfg for
// dials that must not fall back.
func (e *exam) settings() bool {
	t, err := conn.NewTransport(e.cfg)
	if err != nil {
		e.fail(checkSettings, "", badSetting(), strings.ReplaceAll(err.Error(), "\n", "; "))
		return false
	}
	_ = t.Close() // It has no connections.

	// NewTransport has checked whichever of these variables apply.
	e.selector, _ = rdma.ParseSelector(cmp.Or(e.cfg.Device, strings.TrimSpace(os.Getenv("VERBLINE_DEVICE"))))
	if e.cfg.MaxPinned == 0 {
		e.cfg.MaxPinned, _ = size.Parse(strings.TrimSpace(os.Getenv("VERBLINE_MAX_PINNED")))
	}
	if e.cfg.Mode == conn.Auto {
		_ = e.cfg.Mode.UnmarshalText([]byte(os.Getenv("VERBLINE_MODE")))
	}
	if e.cfg.Mode == conn.TCPOnly {
		e.warn(checkSettings, "", disabled(), "the mode is TCPOnly, so programs will not use RDMA even if it works")
	}
	e.ownMode = e.cfg.Mode
	// RequireRDMA overrides LazyRDMA on both ends. A running service may hold the RDMA port.
	e.cfg.Mode, e.cfg.RDMAPort, e.cfg.Logger, e.cfg.PathTimeout = conn.RequireRDMA, 0, nil, pathTimeout
	return true
}
