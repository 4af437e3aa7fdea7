package shm

import (
	"io"
	"net"
	"os"
	"runtime/pprof"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// slowToClose returns a socket whose last close lasts until the test has ended: it lingers
// over bytes that nobody reads.
func slowToClose(t *testing.T) int {
	dialled, accepted := testbed.TCPPair(t)
	t.Cleanup(func() { _ = accepted.Close() })
	tcp := dialled.(*net.TCPConn)
	require.NoError(t, accepted.(*net.TCPConn).SetReadBuffer(4096))
	require.NoError(t, tcp.SetWriteBuffer(128<<10))
	require.NoError(t, tcp.SetLinger(1000))
	raw, err := tcp.SyscallConn()
	require.NoError(t, err)
	var fd int
	require.NoError(t, raw.Control(func(s uintptr) { fd, err = unix.FcntlInt(s, unix.F_DUPFD_CLOEXEC, 0) }))
	require.NoError(t, err)
	require.NoError(t, tcp.Close())
	for p := make([]byte, 64<<10); err == nil; {
		_, err = unix.Write(fd, p)
	}
	return fd
}

// leaveSlowFile sends as many harmless files as before says, and then one that is slow to
// close. The socket is left with the only reference to that.
func leaveSlowFile(t *testing.T, s socket, before, flags int) {
	fd := slowToClose(t)
	files := append([]int{int(os.Stdin.Fd())}[:before], fd)
	require.NoError(t, unix.Sendmsg(int(s), []byte{0}, unix.UnixRights(files...), nil, flags))
	closeFile(fd)
}

func returns(t *testing.T, what string, f func()) {
	t.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	select {
	case <-done:
	case <-time.After(testbed.Patience):
		t.Error(what, "hangs")
	}
}

// slowFiles are the ways to put such a file into a socket.
var slowFiles = map[string]func(*testing.T, socket){
	"alone":          func(t *testing.T, s socket) { leaveSlowFile(t, s, 0, 0) },
	"behind another": func(t *testing.T, s socket) { leaveSlowFile(t, s, 1, 0) },
	"as urgent data": func(t *testing.T, s socket) {
		if unix.Send(int(s), []byte{0}, unix.MSG_OOB) != nil {
			t.Skip("this kernel's Unix sockets have no urgent data")
		}
		leaveSlowFile(t, s, 0, unix.MSG_OOB)
		s.ring()
	},
}

func TestAFileThatIsSlowToCloseHoldsUpNoConnection(t *testing.T) {
	for name, leave := range slowFiles {
		for _, announced := range []bool{true, false} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				victims, own := newLinks(t)
				t.Cleanup(own.Discard)
				var victim *end
				t.Cleanup(func() { <-victim.ended })
				leave(t, own.socket)
				dialled, accepted := testbed.Sockets(0)
				if announced {
					(&rogue{Link: own}).send(grow, 0, 0, nil)
				}
				returns(t, "the connection", func() {
					victim = startEnd(t, victims, accepted, false)
					_ = dialled.Close()
					_, _ = io.Copy(io.Discard, victim.Bytes)
					<-victim.ended
				})
			})
		}
	}
}

func knock(t *testing.T, host *Meeting) socket {
	s, err := newSocket(unix.SOCK_STREAM)
	require.NoError(t, err)
	t.Cleanup(s.close)
	require.NoError(t, unix.Connect(int(s), host.address()))
	return s
}

func TestAFileThatIsSlowToCloseHoldsUpNoHandshake(t *testing.T) {
	for name, leave := range slowFiles {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host, err := Invite()
			require.NoError(t, err)
			early := knock(t, host)
			genuine.pass(t, early, []byte{0})
			leave(t, early)
			guest, err := Visit(host.Name, host.Token)
			require.NoError(t, err)
			defer guest.Close()
			leave(t, knock(t, host))
			returns(t, "the listener", func() {
				defer host.Close()
				if l, err := host.Admit(); assert.NoError(t, err) {
					l.Discard()
				}
			})
		})
	}
}

func TestFilesThatAreSlowToCloseTakeFewThreadsAndDescriptors(t *testing.T) {
	t.Run("while they linger", func(t *testing.T) {
		threads := pprof.Lookup("threadcreate")
		before := threads.Count()
		for range maxUnclosed {
			dropFile(slowToClose(t))
		}
		_, err := Invite()
		assert.ErrorIs(t, err, ErrShortage)
		assert.Less(t, threads.Count()-before, maxUnclosed/2)
	})
	testbed.Eventually(t, "they have all closed", func() bool { return unclosed.Load() == 0 })
	m, err := Invite()
	require.NoError(t, err)
	m.Close()
}

// useUpDescriptors leaves the process none until the test ends.
func useUpDescriptors(t *testing.T) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	t.Cleanup(func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) })
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: limit.Max}))
	for fd, err := unix.Dup(0); err == nil; fd, err = unix.Dup(0) {
		held := fd
		t.Cleanup(func() { closeFile(held) })
	}
}

func TestAProcessWithNoDescriptorLeftTakesLargeRings(t *testing.T) {
	leavesNothing(t)
	rogues, files := make([]*rogue, 2), make([]int, 2)
	for i := range rogues {
		rogues[i] = startRogue(t, false)
		large, fd, err := makeSegment(largeSegments)
		require.NoError(t, err)
		defer closeFile(fd)
		rogues[i].out.large, files[i] = large, fd
	}
	for i, r := range rogues {
		useUpDescriptors(t)
		require.NoError(t, r.socket.pass([]byte{0}, files[i]))
		r.moveTo(r.out.large.bytes, grow)
		r.send(data, 100, 0, testbed.Bytes(1, 100))
		r.sendRecord(wire.Record{Type: wire.Fin, Flags: wire.Closed, Offset: 100})
		require.NoError(t, r.tcp.Close())
		got, err := io.ReadAll(r.victim.Bytes)
		require.NoError(t, err)
		require.Equal(t, testbed.Bytes(1, 100), got)
		<-r.victim.ended
	}
}

func TestAPeerThatHasGoneIsNotBlamedOnTheSystem(t *testing.T) {
	r := newRogue(t, false)
	require.NoError(t, unix.Shutdown(int(r.socket), unix.SHUT_RDWR))
	require.NoError(t, r.victim.Bytes.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
	_, err := r.victim.Bytes.Write(make([]byte, 2*firstSize))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	r.victim.mu.Lock()
	defer r.victim.mu.Unlock()
	assert.Empty(t, r.victim.degraded)

	err = r.victim.link.socket.pass([]byte{0}, 0)
	assert.ErrorIs(t, err, syscall.EPIPE)
	assert.NotErrorIs(t, err, ErrUnavailable)
}
