package engine

import (
	"net"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/tcp"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/progress"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/internal/workers"
)

// A Config is what the handshake and the Transport settled.
type Config struct {
	Socket net.Conn
	Link   link.Polled // Without one, the socket carries the payload.

	// Pending is set if the handshake is still using the socket. Calls work, but nothing
	// is sent or received until [Engine.Begin].
	Pending bool

	Window, PeerWindow int // These are the two sides' byte windows.
	Features           wire.Features
	Strict             bool // The connection fails rather than carry payload on the socket.
	EagerLimit         int
	ShareKeys          bool // It is [link.Conn.ShareKeys].

	// PathTimeout is how long a polled link may deliver nothing. Zero means about a second.
	PathTimeout time.Duration

	// Messages is nil for a stream of bytes.
	Messages *message.Config

	Spin    progress.SpinPolicy
	Sweeper *progress.Sweeper
	Ticker  *progress.Ticker
	Workers *workers.Pool
	Owner   Owner

	// Busy, which may be nil, is called once the socket has carried enough to make a polled
	// link worth its cost. No lock is held.
	Busy func()

	// Vanished, which may be nil, reports whether the peer's host has ignored the
	// socket for too long.
	Vanished func() bool

	// Rails is set if Features has [wire.Tethers]. The two fields below it matter only then.
	Rails Rails

	// KeepAlive is how long the peer's host may be silent. Zero leaves that to TCP's own limit.
	KeepAlive time.Duration

	// Reaches, which may be nil, reports whether the peer's kernel has taken all that it has
	// room for of what was written to the socket.
	Reaches func() bool

	// Degraded, which may be nil, is [link.Conn.Degraded].
	Degraded func(card.Feature, error)

	// Kernel is under the socket. If it is nil, Close sends no tail.
	Kernel tcp.Kernel

	// Explain puts the cause of a link's end in words for the peer.
	Explain func(error) *wire.Reason

	// PeerCause is the reverse. It is given nil if the peer did not say why.
	PeerCause func(*wire.Reason) error
}

// An Owner hears what becomes of an engine. No lock is held during its calls.
type Owner interface {
	// FailedOver says that the stream has moved to the socket, or waits for another rail.
	FailedOver(cause error)

	// Line passes on what the peer gave to [Engine.SendLine]. It must not block
	// or keep line. An error ends the connection.
	Line(line []byte) error

	// Ended says that the engine holds no more socket, goroutine or pinned
	// memory. What has arrived can still be read.
	Ended()
}

// An Engine is one end of a connection. It is safe for concurrent use.
type Engine struct {
	// Exactly one of these is set.
	Bytes    *Bytes
	Messages *Messages

	mu  mutex
	cfg Config
	due due.Set

	stream *stream.Stream
	path   path.Path
	poller progress.Poller

	// While the path is Active, the last four are one link. In a failover only polled and
	// source are left, until the link has ended. On the socket, carrier is tcp.
	tcp     *tcp.Link
	polled  link.Polled     // It is set from Attach until the link has ended.
	running link.Polled     // This is polled, until that is stopped.
	source  progress.Source // This is polled too, kept to save a conversion at each poll.
	carrier link.Link       // This carries the payload. It is nil during a failover.
	shared  link.Conn       // This is the connection as its links see it.
	port    link.Port       // The newest polled link was on this port.
	durable bool            // That link is a [link.Durable].

	routes *routes // It is nil unless both hosts have several ports.

	callers  callers
	contexts contextWatches
	timer    timer
	closeBy  deadline

	workers       int // This counts the goroutines that hold the socket or a link.
	writingSocket bool
	stats         Stats
	devices       deviceLedger

	// These are bound once, so that starting their goroutines does not allocate.
	backgroundPoller, socketWriter, lateTicker func()
}

// New starts an engine, which takes over cfg's socket and link.
func New(cfg Config) *Engine {
	e := &Engine{cfg: cfg, path: path.New(cfg.Strict, inSlowTicks(cfg.PathTimeout))}
	e.cfg.Link = nil // A second reference would keep a failed link from being collected.
	e.stream = stream.New(cfg.Window, cfg.PeerWindow, &e.due)
	e.mu.init()
	e.callers.init(&e.poller)
	e.closeBy.waiter = &e.callers.closer
	e.backgroundPoller, e.socketWriter, e.lateTicker = e.pollInBackground, e.writeSocket, e.tickLate
	e.shared = link.Conn{
		Stream: e.stream, Due: &e.due, Counters: &e.stats.Counters, Locked: e.locked, Background: e.inBackground,
		Features: cfg.Features, EagerLimit: cfg.EagerLimit, Strict: cfg.Strict, ShareKeys: cfg.ShareKeys, Degraded: cfg.Degraded,
	}
	if cfg.Messages == nil {
		e.Bytes = newBytes(e)
	} else {
		e.shared.CountDevice = e.devices.enter
		e.Messages = newMessages(e, *cfg.Messages)
		e.shared.TransferDone = e.Messages.rma.Initiator.TransferDone
	}
	if cfg.Rails == nil {
		e.tcp = tcp.New(cfg.Socket, &e.shared, cfg.Vanished)
	} else {
		e.tcp = tcp.New(cfg.Socket, &e.shared, nil) // A silent socket is for the routes to judge.
		e.path, e.routes = path.OnRails(cfg.Strict, inSlowTicks(cfg.PathTimeout)), newRoutes(e)
	}

	e.mu.Lock()
	defer e.unlock()
	if cfg.Pending {
		e.holdSocket()
	} else {
		e.startWorker(e.readSocket)
	}
	if cfg.Link != nil {
		e.attach(cfg.Link)
	}
	e.followPath()
	return e
}

// Stats are an engine's counters.
type Stats struct {
	link.Counters
	Received, Failovers int64
	RefusedWindows      int64
}

// Stats returns the counters.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	defer e.unlock()
	stats := e.stats
	stats.Received = int64(e.stream.Received())
	if e.Messages != nil {
		stats.RefusedWindows = int64(e.Messages.rma.Target.RefusedWindows())
		stats.Copied += e.Messages.conn.Copied + e.Messages.rma.Copied
	}
	return stats
}

// Path returns the port of the newest polled link, and whether that link carries the
// connection, or did when it ended. If not, cause says why the link was given up.
func (e *Engine) Path() (port link.Port, onLink bool, cause error) {
	e.mu.Lock()
	defer e.unlock()
	if e.path.OnLink() {
		return e.port, true, nil
	}
	return e.port, false, e.linkCause()
}
