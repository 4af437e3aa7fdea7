package conn

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/pace"
	"github.com/verbline/verbline/internal/progress"
	"github.com/verbline/verbline/internal/workers"
	"github.com/verbline/verbline/rdma"
)

// A Transport dials and listens with one [Config], and counts what its
// connections do. It holds no device and no pinned memory while it has no use for
// them. It is safe for concurrent use. Make one with [NewTransport]: the zero value
// refuses every call.
//
// As in package net, the garbage collector closes a connection or a listener that the
// application has dropped.
type Transport struct {
	cfg     Config
	invalid error // If the Config or the environment is invalid, every dial and listen returns this.
	side    *handshake.Side
	sweeper progress.Sweeper
	ticker  progress.Ticker
	workers workers.Pool
	spin    progress.SpinPolicy
	pool    *buffer.Pool
	buffers atomic.Int64 // It counts the Buffers that the application holds.

	rdmaOpened   atomic.Int64
	sharedOpened atomic.Int64
	degraded     degradations

	keepsDropped bool // Tests set it, so that the collector closes nothing.

	dialSocket func(*net.Dialer, context.Context, string, string) (net.Conn, error)
	greeting   pace.Keyed[string]
	servers    knownServers
	storms     storms

	ctx    context.Context // Close cancels it.
	cancel context.CancelFunc
	busy   sync.WaitGroup // Close waits for dials, listeners, engines and their returns to RDMA.

	mu         sync.Mutex
	dials      fifo.List[context.CancelFunc]
	conns      map[connection]struct{}
	listeners  map[*listener]struct{}
	endedStats ConnStats // It adds up the connections that have ended.
	events     [eventCount]map[Reason]int64
	lastSeen   map[cause]time.Time

	endedDevices deviceTotals // It is to Stats.Devices what endedStats is to Stats.Total.
}

// NewTransport returns a Transport, or an error that names what is wrong with cfg
// or with the environment. A missing device is not an error here: each connection
// says what it got.
func NewTransport(cfg Config) (*Transport, error) {
	t := newTransport(cfg, rdma.System())
	if t.invalid != nil {
		return nil, t.invalid
	}
	return t, nil
}

func newTransport(cfg Config, host *rdma.Host) *Transport {
	cfg, invalid := cfg.withDefaults()
	fabric, badFabric := fabricFromEnv()
	invalid = errors.Join(invalid, badFabric)
	if cfg.MaxPinned > 0 {
		host = host.WithBudget(cfg.MaxPinned)
	}
	selector, _ := rdma.ParseSelector(cfg.Device) // withDefaults has checked it.
	t := &Transport{
		cfg: cfg, invalid: invalid, spin: progress.NewSpinPolicy(cfg.Spin), pool: buffer.NewPool(rc.Mapper{Host: host}),
		side: &handshake.Side{Settings: handshake.Settings{
			Host: host, Options: rdma.Options{Selector: selector, TrafficClass: uint8(cfg.TrafficClass)},
			Port: uint16(cfg.RDMAPort), Networks: cfg.Networks, MaxMessage: cfg.MaxMessage, MostRails: cfg.Rails,
			Features: featuresFor(cfg), PathTimeout: cfg.PathTimeout,
			Disabled: cfg.Mode == TCPOnly, Strict: cfg.Mode == RequireRDMA, BypassProxy: cfg.BypassProxy, Lazy: cfg.LazyRDMA,
			ServiceLevel: fabric.serviceLevel, Partition: fabric.partition,
		}},
		dialSocket: (*net.Dialer).DialContext,
		conns:      map[connection]struct{}{}, listeners: map[*listener]struct{}{}, lastSeen: map[cause]time.Time{}, endedDevices: deviceTotals{},
	}
	t.side.Workers = &t.workers
	for i := range t.events {
		t.events[i] = map[Reason]int64{}
	}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

var defaultTransport struct {
	sync.Mutex
	*Transport
}

// Default returns the Transport of [Dial] and [Listen], which has the zero Config.
// If the environment is invalid, its dials and listens fail with that error. Once
// it is closed, the next call returns a new one.
func Default() *Transport {
	defaultTransport.Lock()
	defer defaultTransport.Unlock()
	if defaultTransport.Transport == nil || defaultTransport.ctx.Err() != nil {
		defaultTransport.Transport = newTransport(Config{}, rdma.System())
	}
	return defaultTransport.Transport
}

// Dial is [Transport.DialContext] on the default Transport, without a context.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext is [Transport.DialContext] on the default Transport.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return Default().DialContext(ctx, network, address)
}

// Listen is [Transport.Listen] on the default Transport.
func Listen(network, address string) (net.Listener, error) {
	return Default().Listen(network, address)
}

// beginCall checks that a dial or listen may start. If so, Close waits for the
// caller, who must call t.busy.Done.
func (t *Transport) beginCall(network string) error {
	if t.isZero() {
		return errZeroTransport
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.invalid != nil:
		return t.invalid
	case network != "tcp" && network != "tcp4" && network != "tcp6":
		return net.UnknownNetworkError(network)
	case t.ctx.Err() != nil:
		return net.ErrClosed
	}
	t.busy.Add(1)
	return nil
}

// cancelAtClose has Close call a dial's function. That is far cheaper than a context.AfterFunc.
func (t *Transport) cancelAtClose(dial *fifo.Node[context.CancelFunc]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.dials.Push(dial)
	if t.ctx.Err() != nil {
		dial.Value()
	}
}

func (t *Transport) endDial(dial *fifo.Node[context.CancelFunc]) {
	dial.Value()
	t.mu.Lock()
	defer t.mu.Unlock()
	dial.Remove()
}

// admit adds a new connection to the Transport, or discards it if that has closed.
func (t *Transport) admit(c connection) (net.Conn, error) {
	if !t.track(c) {
		discard(c)
		return nil, net.ErrClosed
	}
	return c, nil
}

// track adds a new connection to the Transport, or reports false if that has closed.
func (t *Transport) track(c connection) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx.Err() != nil {
		return false
	}
	t.conns[c] = struct{}{}
	return true
}

// discard resets a connection that the application has never had. A clean end
// would tell the peer that its bytes were read.
func discard(c connection) {
	c.abort()
	_ = c.Close() // Nothing has been written.
}

// forget removes a connection that has ended, and keeps its counters in the totals.
func (t *Transport) forget(c connection) {
	stats, devices := c.stats(), devicesOf(c)
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, known := t.conns[c]; known {
		delete(t.conns, c)
		t.endedStats.add(stats)
		t.endedDevices.add(devices)
	}
}

func (t *Transport) connections() []connection {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.conns))
}

// Close ends the Transport's dials, closes its listeners and connections, and
// gives back the pinned memory that is then unused. It waits for delivery as the
// Close of each connection does, and returns their errors.
func (t *Transport) Close() error {
	if t.isZero() {
		return errZeroTransport
	}
	t.mu.Lock()
	t.cancel()
	for dial := t.dials.Front(); dial != nil; dial = dial.Next() {
		dial.Value()
	}
	listeners := slices.Collect(maps.Keys(t.listeners))
	t.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close() // Its owner may have closed it just now.
	}

	// A pending stream may be passing its bytes to a new connection, which must outlive that.
	pendingErr := closeAll(slices.DeleteFunc(t.connections(), func(c connection) bool {
		_, pending := c.(*pendingStream)
		return !pending
	}))
	err := errors.Join(pendingErr, closeAll(t.connections()))
	t.busy.Wait()
	t.workers.Close()
	t.pool.Close()
	t.side.Close()
	t.side.Host.Trim()
	return err
}

// closeAll closes connections at once, and then ends what they are still delivering.
func closeAll(conns []connection) error {
	errs := make([]error, len(conns))
	var closing sync.WaitGroup
	for i, c := range conns {
		closing.Go(func() {
			if err := c.Close(); !errors.Is(err, net.ErrClosed) {
				errs[i] = err
			}
			c.abort()
		})
	}
	closing.Wait()
	return errors.Join(errs...)
}
