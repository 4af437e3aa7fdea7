package conn

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testbed"
)

// fullSocket returns a writer whose kernel holds bytes that the reader's has not taken.
func fullSocket(t *testing.T) (writer *net.TCPConn, reader net.Conn, written int) {
	dialled, reader := testbed.TCPPair(t)
	t.Cleanup(func() { _, _ = dialled.Close(), reader.Close() })
	require.NoError(t, reader.SetDeadline(time.Now().Add(testbed.Patience)))
	writer = dialled.(*net.TCPConn)
	// Only the kernel's refusal shows that it is full. A deadline might pass before that.
	data := testbed.Bytes(1, 32<<20)
	control(t, writer, func(fd int) error {
		for {
			n, err := unix.Write(fd, data[written:])
			if errors.Is(err, unix.EAGAIN) {
				return nil
			} else if err != nil {
				return err
			}
			written += n
		}
	})
	return writer, reader, written
}

func control(t *testing.T, socket *net.TCPConn, f func(fd int) error) {
	raw, err := socket.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { require.NoError(t, f(int(fd))) }))
}

func TestOnlyAnEntrustedSocketOutlivesItsPeersWrites(t *testing.T) {
	for _, entrusted := range []bool{false, true} {
		for _, writesFirst := range []bool{false, true} {
			writer, reader, written := fullSocket(t)
			if writesFirst {
				require.NoError(t, testbed.Send(reader, 2, 10<<10, 10<<10))
			}
			require.True(t, !entrusted || kernelUnder(writer).Entrust())
			require.NoError(t, writer.Close())
			if !writesFirst {
				require.NoError(t, testbed.Send(reader, 2, 10<<10, 10<<10))
			}
			n, err := io.Copy(testbed.NewStream(1), reader)
			assert.Equal(t, entrusted, err == nil && n == int64(written), "read %d of %d bytes, and then %v", n, written, err)
		}
	}
}

func TestSocketThatTakesNoFilterIsSafeOnlyOnceAllIsTaken(t *testing.T) {
	writer, reader, written := fullSocket(t)
	control(t, writer, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_LOCK_FILTER, 1) })
	kernel := kernelUnder(writer)
	require.False(t, kernel.Entrust())
	require.NoError(t, testbed.Expect(reader, 1, written))
	testbed.Eventually(t, "the socket is safe", kernel.Entrust)
}

func TestTailOutlastsTheLimitOnSilence(t *testing.T) {
	writer, reader, written := fullSocket(t)
	setUserTimeout(writer, 100*time.Millisecond)
	kernelUnder(writer).AllowPause()
	time.Sleep(time.Second) // The kernel would give up at its next probe.
	require.NoError(t, errors.Join(writer.Close(), testbed.Expect(reader, 1, written)))
}

func TestUnknownSocketHasNoKernel(t *testing.T) {
	pipe, _ := net.Pipe()
	assert.Nil(t, kernelUnder(pipe))
}

// A peer that has had everything says so and closes, and a late tail then draws a reset.
// Entrust discards that word unread, so it must not leave Close to report the reset.
func TestSocketThatWasResetAfterThePeersLastWordIsSafe(t *testing.T) {
	writer, reader, _ := fullSocket(t)
	require.NoError(t, errors.Join(testbed.Send(reader, 2, 32, 32), reader.Close()))
	testbed.Eventually(t, "the reset has come", func() (reset bool) {
		control(t, writer, func(fd int) error {
			_, err := unix.Getpeername(fd)
			reset = err != nil
			return nil
		})
		return reset
	})
	assert.True(t, kernelUnder(writer).Entrust())
}
