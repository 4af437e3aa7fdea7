package shm

import (
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/engine"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/progress"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/internal/workers"
	"github.com/verbline/verbline/rdma"
)

func newLinks(tb testing.TB) (listeners, diallers *Link) {
	host, err := Invite()
	require.NoError(tb, err)
	defer host.Close()
	guest, err := Visit(host.Name, host.Token)
	require.NoError(tb, err)
	defer guest.Close()
	a, err := host.Admit()
	require.NoError(tb, err)
	b, err := guest.Finish()
	require.NoError(tb, err)
	return a.(*Link), b.(*Link)
}

// An end is an engine on a link.
type end struct {
	*engine.Engine
	link  *Link
	ended chan struct{}

	mu       sync.Mutex
	degraded []error
}

func (*end) FailedOver(error)  { panic("a failover from shared memory") }
func (*end) Line([]byte) error { return nil }
func (e *end) Ended()          { close(e.ended) }

func startEnd(tb testing.TB, l *Link, socket net.Conn, messages bool) *end {
	e, pool := &end{link: l, ended: make(chan struct{})}, new(workers.Pool)
	cfg := engine.Config{
		Socket: socket, Link: l, Window: stream.InitialWindow, PeerWindow: stream.InitialWindow, EagerLimit: 48 << 10,
		Features: wire.Supported &^ wire.Tethers, Workers: pool, Owner: e,
		Sweeper: new(progress.Sweeper), Ticker: new(progress.Ticker),
		Explain: func(error) *wire.Reason { return new(wire.Reason) }, PeerCause: func(*wire.Reason) error { return io.ErrClosedPipe },
		Degraded: func(_ card.Feature, err error) {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.degraded = append(e.degraded, err)
		},
	}
	if messages {
		cfg.Messages = &message.Config{Pool: buffer.NewPool(rc.Mapper{Host: rdma.System()}), MaxMessage: 1 << 20, EagerLimit: cfg.EagerLimit}
	}
	e.Engine = engine.New(cfg)
	tb.Cleanup(func() {
		e.Abort()
		<-e.ended
		pool.Close()
	})
	return e
}

// leavesNothing checks that the test's rings have all been freed when it ends.
func leavesNothing(tb testing.TB) {
	before := Used()
	tb.Cleanup(func() { require.Equal(tb, before, Used()) })
}

func newEnds(t *testing.T) (a, b *end) {
	leavesNothing(t)
	one, other := newLinks(t)
	dialled, accepted := testbed.Sockets(0)
	return startEnd(t, one, accepted, false), startEnd(t, other, dialled, false)
}

// A rogue has a link's memory and socket, and no engine to make it keep the rules.
type rogue struct {
	*Link
	tb     testing.TB
	tcp    net.Conn
	victim *end
}

func newRogue(tb testing.TB, messages bool) *rogue {
	leavesNothing(tb)
	return startRogue(tb, messages)
}

func startRogue(tb testing.TB, messages bool) *rogue {
	victims, own := newLinks(tb)
	tb.Cleanup(own.Discard)
	dialled, accepted := testbed.Sockets(0)
	return &rogue{Link: own, tb: tb, tcp: dialled, victim: startEnd(tb, victims, accepted, messages)}
}

// send publishes a frame that claims the given length, with as much of payload as the ring has room for.
func (r *rogue) send(k kind, length int, report uint64, payload []byte) {
	w := &r.out
	frame, h := w.header(), newHead(w.number, k, length, 0)
	frame.report = report
	copy(w.ring[w.at+headerSize:], payload)
	if k == wrap {
		length = w.toEnd()
	}
	w.advance(min(frameSize(length), w.toEnd()))
	w.publish(frame, h)
	r.socket.ring()
}

// A forgery is a file that is passed for a ring.
type forgery struct {
	size   int64
	seals  int
	sparse bool
}

func (f forgery) pass(tb testing.TB, s socket, with []byte) {
	fd, err := unix.MemfdCreate("forgery", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(tb, err)
	defer closeFile(fd)
	require.NoError(tb, unix.Ftruncate(fd, f.size))
	if !f.sparse && f.size > 0 {
		require.NoError(tb, unix.Fallocate(fd, 0, 0, f.size))
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, f.seals)
	require.NoError(tb, err)
	_ = s.pass(with, fd) // The victim may have gone.
	_ = unix.Ftruncate(fd, 0)
}

// forgeries are what must be refused in place of a ring of the given size, by the text that says why.
func forgeries(size int64) map[forgery]string {
	return map[forgery]string{
		{size, 0, false}: "not sealed",
		{size, seals &^ unix.F_SEAL_SHRINK, false}:       "not sealed",
		{size, seals &^ unix.F_SEAL_FUTURE_WRITE, false}: "not sealed",
		{size - 4096, seals, false}:                      "bytes, and not",
		{1 << 40, seals, true}:                           "bytes, and not",
		{0, seals, false}:                                "bytes, and not",
		{size, seals, true}:                              "holes",
	}
}
