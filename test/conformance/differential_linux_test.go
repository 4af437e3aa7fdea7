package conformance

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A difference is a row of the table in docs/deployment.md.
type difference struct {
	when, call    string
	tcp, verbline string
	applies       func(own, peer *endState) bool
}

var differences = []difference{
	{"The peer closed with bytes unread", "Read", "ECONNRESET", "io.EOF",
		func(_, peer *endState) bool { return peer.leftUnread }},
	{"The same, once a call has reported it, or if the peer had half-closed", "Write", "EPIPE", "ECONNRESET",
		func(own, peer *endState) bool { return peer.leftUnread && !own.shut }},
	{"The same, after this end has half-closed", "Write", "ECONNRESET", "EPIPE",
		func(own, peer *endState) bool { return peer.leftUnread && own.shut }},
	{"The peer has closed, or both ends have half-closed", "CloseWrite", "ENOTCONN", "nil",
		func(own, peer *endState) bool { return peer.closed || own.shut && peer.shut }},
}

func TestDifferencesAreDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/deployment.md")
	require.NoError(t, err)
	for _, d := range differences {
		row := fmt.Sprintf("| %s | `%s` | `%s` | `%s` |", d.when, d.call, d.tcp, d.verbline)
		assert.True(t, strings.Contains(string(page), row), "no row %s", row)
	}
}

func TestSameAsTCP(t *testing.T) {
	t.Parallel()
	t.Run("simulated", func(t *testing.T) {
		seen := compareWithTCP(rig.Simulate(t, simdev.MLX5(), rig.Strict), 150)
		for i, d := range differences {
			assert.Positive(t, seen[i], "the docs list a difference that is gone: %s: %s", d.when, d.call)
		}
	})
	t.Run("after a failover", func(t *testing.T) { compareWithTCP(framedTCP(t, conn.Config{}), 40) })
	t.Run("shared memory", func(t *testing.T) { compareWithTCP(rig.Sharing(t, conn.Config{}), 40) })
	t.Run("begun on TCP", func(t *testing.T) { compareWithTCP(rig.RawTCP(t, conn.Config{}), 40) })
}

func TestDeviceSameAsTCP(t *testing.T) {
	seeds := 20
	if testing.Short() {
		seeds = 5
	}
	testbed.EachDevice(t, func(t *testing.T, device string) { compareWithTCP(rig.OnDevice(t, device, rig.Strict), seeds) })
}

// compareWithTCP makes the same calls on a pair of the rig's and a pair of the
// kernel's, for each seed. It returns how often it met each of the differences.
func compareWithTCP(r *rig.Rig, seeds int) []int {
	kernel, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(r, err)
	defer kernel.Close()
	seen := make([]int, len(differences))
	for seed := range seeds {
		dialled, err := net.Dial("tcp", kernel.Addr().String())
		require.NoError(r, err)
		accepted, err := kernel.Accept()
		require.NoError(r, err)
		tcp := newTrial(r, dialled, accepted)
		dialled, accepted = r.Pair()
		verbline := newTrial(r, dialled, accepted)

		var story []string
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		for range 40 {
			m := randomMove(random, tcp)
			own, peer := tcp.ends[m.end], tcp.ends[1-m.end]
			want, got := tcp.play(m), verbline.play(m)
			story = append(story, fmt.Sprintf("%+v: TCP %+v, verbline %+v", m, want, got))
			if got == want {
				continue
			}
			known := slices.IndexFunc(differences, func(d difference) bool {
				return d.call == m.call && want.n == got.n && d.tcp == want.err && d.verbline == got.err && d.applies(own, peer)
			})
			if _, raw := dialled.(syscall.Conn); known < 0 || raw && m.call != "CloseWrite" {
				require.FailNow(r, "a difference that the docs do not list", "seed %d:\n%s", seed, strings.Join(story, "\n"))
			}
			seen[known]++
		}
		for i := range 2 {
			tcp.ends[i].Close()
			verbline.ends[i].Close()
		}
	}
	return seen
}

// A move is one call on one end.
type move struct {
	end  int
	call string
	size int  // of a Read or Write
	past bool // a deadline is, or else it is far off
}

// maxUnread fits the buffers of both pairs, so that no write waits.
const maxUnread = 60 * KiB

func randomMove(random *rand.Rand, t *trial) move {
	m := move{end: random.IntN(2)}
	size := []int{0, 1, random.IntN(100), random.IntN(5000), random.IntN(maxUnread), maxUnread}[random.IntN(6)]
	switch dice := random.IntN(100); {
	case dice < 35:
		m.call, m.size = "Write", min(size, maxUnread-t.unread(1-m.end))
	case dice < 75:
		m.call, m.size = "Read", size
	case dice < 91:
		m.call, m.past = []string{"SetDeadline", "SetReadDeadline", "SetWriteDeadline"}[random.IntN(3)], random.IntN(3) == 0
	case dice < 96:
		m.call = "CloseWrite"
	default:
		m.call = "Close"
	}
	return m
}

// A trial is a pair, and what has been done to it.
type trial struct {
	testing.TB
	ends [2]*endState
}

type endState struct {
	net.Conn
	out, in *testbed.Stream
	sent    int64 // to a peer that was open

	shut, closed, leftUnread, readExpired bool
}

func newTrial(tb testing.TB, a, b net.Conn) *trial {
	t := &trial{TB: tb}
	for i, c := range []net.Conn{a, b} {
		require.NoError(tb, c.SetDeadline(time.Now().Add(testbed.Patience)))
		t.ends[i] = &endState{Conn: c, out: testbed.NewStream(i), in: testbed.NewStream(1 - i)}
	}
	return t
}

func (t *trial) unread(end int) int { return int(t.ends[1-end].sent - t.ends[end].in.Offset) }

// A callResult is all that a caller can tell.
type callResult struct {
	n   int
	err string
}

// play makes a move, and waits until its effects have reached the other end.
func (t *trial) play(m move) callResult {
	own, peer := t.ends[m.end], t.ends[1-m.end]
	deadline := time.Now().Add(testbed.Patience)
	if m.past {
		deadline = time.Unix(1, 0)
	}
	var n int
	var err error
	switch m.call {
	case "Write":
		n, err = t.write(own, peer, m.size)
	case "Read":
		n, err = t.read(own, peer, m.size, t.unread(m.end))
	case "SetDeadline":
		err, own.readExpired = own.SetDeadline(deadline), m.past
	case "SetReadDeadline":
		err, own.readExpired = own.SetReadDeadline(deadline), m.past
	case "SetWriteDeadline":
		err = own.SetWriteDeadline(deadline)
	case "CloseWrite":
		err, own.shut = rig.CloseWrite(own.Conn), true
		t.await(peer, unix.POLLRDHUP, nil)
	case "Close":
		own.leftUnread = own.leftUnread || !own.closed && t.unread(m.end) > 0
		err, own.shut, own.closed = own.Close(), true, true
		event := int16(unix.POLLRDHUP)
		if own.leftUnread {
			event = unix.POLLHUP
		}
		t.await(peer, event, func() bool { return rig.HasEnded(peer.Conn) })
	}
	return callResult{n, t.nameOf(err)}
}

func (t *trial) write(own, peer *endState, size int) (int, error) {
	ahead, p := *own.out, make([]byte, size)
	_, _ = ahead.Read(p)
	n, err := own.Write(p)
	_, _ = own.out.Read(p[:n])
	if peer.closed {
		if n > 0 {
			t.await(own, unix.POLLHUP, nil) // The write draws a reset.
		}
		return n, err
	}
	own.sent += int64(n)
	testbed.Eventually(t, "the write has arrived", func() bool {
		if _, ok := peer.Conn.(syscall.Conn); !ok {
			return rig.StatsOf(t, peer.Conn).BytesReceived == own.sent
		}
		var queued int
		t.control(peer, func(fd int) { queued, _ = unix.IoctlGetInt(fd, unix.SIOCINQ) })
		return peer.in.Offset+int64(queued) == own.sent
	})
	return n, err
}

func (t *trial) read(own, peer *endState, size, unread int) (int, error) {
	// A read that has to wait is ended by a deadline.
	if size > 0 && unread == 0 && !peer.shut && !own.closed && !own.readExpired {
		require.NoError(t, own.SetReadDeadline(time.Now().Add(200*time.Microsecond)))
		defer func() { require.NoError(t, own.SetReadDeadline(time.Now().Add(testbed.Patience))) }()
	}
	p := make([]byte, size)
	n, err := own.Read(p)
	_, wrong := own.in.Write(p[:n])
	require.NoError(t, wrong)
	return n, err
}

// await waits for an event on a kernel's connection, or a condition on verbline's own.
func (t *trial) await(end *endState, event int16, holds func() bool) {
	if _, ok := end.Conn.(syscall.Conn); ok {
		holds = func() bool {
			fds := []unix.PollFd{{Events: event}}
			t.control(end, func(fd int) {
				fds[0].Fd = int32(fd)
				_, _ = unix.Poll(fds, 0)
			})
			return fds[0].Revents&event != 0
		}
	}
	if holds != nil && !end.closed {
		testbed.Eventually(t, "the other end has heard", holds)
	}
}

func (t *trial) control(end *endState, f func(fd int)) {
	raw, err := end.Conn.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { f(int(fd)) }))
}

// nameOf also holds err to the form that package net gives it.
func (t *trial) nameOf(err error) string {
	switch {
	case err == nil:
		return "nil"
	case errors.Is(err, io.EOF):
		require.Same(t, io.EOF, err)
		return "io.EOF"
	}
	op, ok := err.(*net.OpError) //nolint:errorlint // net/http asserts the type.
	require.True(t, ok, "%T: %v", err, err)
	var errno syscall.Errno
	if errors.As(err, &errno) {
		require.IsType(t, new(os.SyscallError), op.Err)
		return unix.ErrnoName(errno)
	}
	return fmt.Sprintf("%s: %v (timeout %v)", op.Op, op.Err, op.Timeout())
}
