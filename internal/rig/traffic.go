package rig

import (
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

// Exchange moves n checked bytes each way at once, in writes of the given size.
func Exchange(a, b net.Conn, n, size int) error {
	return All(
		func() error { return testbed.Send(a, 1, n, size) }, func() error { return testbed.Expect(b, 1, n) },
		func() error { return testbed.Send(b, 2, n, size) }, func() error { return testbed.Expect(a, 2, n) },
	)
}

// OneWay moves n checked bytes in one write.
func OneWay(from, to net.Conn, n int) error {
	return All(func() error { return testbed.Send(from, 3, n, n) }, func() error { return testbed.Expect(to, 3, n) })
}

// Trickle writes both ways at the given interval until stop is called, which
// checks that all of it arrived.
func Trickle(a, b net.Conn, every time.Duration) (stop func() error) {
	stopped := make(chan struct{})
	flow := func(from, to net.Conn, seed int) func() error {
		out, in := testbed.NewStream(seed), testbed.NewStream(seed)
		return func() error {
			err := All(func() error {
				for {
					select {
					case <-stopped:
						return CloseWrite(from)
					case <-time.After(every):
					}
					if _, err := io.CopyN(from, out, 700); err != nil {
						return err
					}
				}
			}, func() error {
				_, err := io.Copy(in, to)
				return err
			})
			if err == nil && in.Offset != out.Offset {
				return io.ErrUnexpectedEOF
			}
			return err
		}
	}
	wait := Start(func() error { return All(flow(a, b, 1), flow(b, a, 2)) })
	return func() error {
		close(stopped)
		return wait()
	}
}

// FillUp writes until the peer takes no more, and returns the count.
func FillUp(r *Rig, c net.Conn, seed int) int {
	data := testbed.Bytes(seed, 24*MiB)
	total := 0
	for n := 0; n > 0 || total < 256*KiB; total += n {
		require.NoError(r, c.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		var err error
		n, err = c.Write(data[total:])
		require.ErrorIs(r, err, os.ErrDeadlineExceeded, "the peer took all, so nothing bounds its memory")
	}
	require.NoError(r, c.SetWriteDeadline(time.Time{}))
	return total
}

// CloseWrite half-closes c.
func CloseWrite(c net.Conn) error { return c.(interface{ CloseWrite() error }).CloseWrite() }

// CheckBytes fails unless p is the first n bytes of a stream.
func CheckBytes(p []byte, seed, n int) error {
	if len(p) != n {
		return fmt.Errorf("%d bytes arrived in place of %d", len(p), n)
	}
	_, err := testbed.NewStream(seed).Write(p)
	return err
}
