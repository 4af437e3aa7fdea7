package conformance

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

func TestConformance(t *testing.T) {
	media := commonMedia()
	media["raw TCP"] = medium{newRig: rig.RawTCP}
	media["framed TCP"] = medium{newRig: framedTCP}
	onEach(t, media, conform)
}

func TestDeviceConformance(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) { conform(t, medium{newRig: rig.Requiring(device), pins: true}) })
}

func conform(t *testing.T, m medium) {
	for name, cfg := range map[string]conn.Config{"nettest": {}, "nettest by rendezvous": {EagerLimit: 1}} {
		t.Run(name, func(t *testing.T) {
			r := m.newRig(t, cfg)
			nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
				a, b = r.Pair()
				return a, b, func() { a.Close(); b.Close() }, nil
			})
			if cfg.EagerLimit == 1 && m.pins {
				total := r.Client.Stats().Total
				assert.Greater(t, total.Rendezvous.Bytes, 100*total.Eager.Bytes)
			}
		})
	}
	for _, promise := range promises {
		t.Run(promise.name, func(t *testing.T) { promise.test(m.newRig(t, conn.Config{})) })
	}
}

var promises = []struct {
	name string
	test func(*rig.Rig)
}{
	{"every size arrives", everySizeArrives},
	{"a deadline leaves an exact count", deadlineLeavesExactCount},
	{"a past deadline loses nothing", pastDeadlineLosesNothing},
	{"both sides write first", bothSidesWriteFirst},
	{"a stopped reader stalls only its writer", stoppedReaderStallsOnlyItsWriter},
	{"Close delivers", closeDelivers},
	{"CloseWrite ends one direction", closeWriteEndsOneDirection},
	{"Close races every call", closeRacesEveryCall},
	{"closing with unread data fails the writer", closingUnreadFailsWriter},
	{"writes do not interleave", writesDoNotInterleave},
	{"copies and vectors arrive", copiesAndVectorsArrive},
	{"errors are those of package net", errorsAreThoseOfNet},
}

func everySizeArrives(r *rig.Rig) {
	a, b := r.Pair()
	// Around each boundary: inline, a floor slot, a loaned one, the eager limit, a chunk, the window.
	for _, edge := range []int{2, 32, 64, 112, 496, 16368, 48 * KiB, 64 * KiB, 256 * KiB} {
		for size := edge - 1; size <= edge+1; size++ {
			require.NoError(r, rig.Exchange(a, b, size, size), "size %d", size)
		}
	}
	require.NoError(r, rig.Exchange(a, b, 3*MiB, 3*MiB))
}

func deadlineLeavesExactCount(r *rig.Rig) {
	a, b := r.Pair()
	n := rig.FillUp(r, a, 1)

	require.NoError(r, rig.All(
		func() error { return testbed.Send(a, 2, 100*KiB, 100*KiB) },
		func() error { return errors.Join(testbed.Expect(b, 1, n), testbed.Expect(b, 2, 100*KiB)) },
	))
}

func pastDeadlineLosesNothing(r *rig.Rig) {
	a, b := r.Pair()
	const total = 512 * KiB
	sent := rig.Start(func() error { return testbed.Send(a, 1, total, 3000) })

	done := make(chan struct{})
	var meddler sync.WaitGroup
	meddler.Go(func() {
		for {
			assert.NoError(r, b.SetReadDeadline(time.Unix(1, 0)))
			select {
			case <-done:
				return
			case <-time.After(100 * time.Microsecond):
			}
		}
	})
	check, buffer, timeouts := testbed.NewStream(1), make([]byte, 5000), 0
	for check.Offset < total || timeouts == 0 {
		n, err := b.Read(buffer)
		if err != nil {
			require.ErrorIs(r, err, os.ErrDeadlineExceeded)
			require.NoError(r, b.SetReadDeadline(time.Time{}))
			timeouts++
		}
		_, err = check.Write(buffer[:n])
		require.NoError(r, err)
	}
	close(done)
	meddler.Wait()
	require.NoError(r, sent())
}

func bothSidesWriteFirst(r *rig.Rig) {
	for _, size := range []int{KiB, 128 * KiB} {
		a, b := r.Pair()
		require.NoError(r, testbed.Send(a, 1, 128*KiB, size))
		require.NoError(r, testbed.Send(b, 2, 128*KiB, size))
		require.NoError(r, testbed.Expect(a, 2, 128*KiB))
		require.NoError(r, testbed.Expect(b, 1, 128*KiB))
	}
}

func stoppedReaderStallsOnlyItsWriter(r *rig.Rig) {
	a, b := r.Pair()
	held := rig.FillUp(r, a, 1)
	if stats := rig.StatsOf(r, a); stats.TCP.Bytes == 0 || stats.Failovers > 0 {
		assert.Equal(r, 256*KiB, held, "a window that nobody reads must not grow")
	}
	blocked := rig.Start(func() error { return testbed.Send(a, 2, MiB, MiB) })

	c, d := r.Pair()
	require.NoError(r, rig.Exchange(c, d, MiB, 128*KiB))

	require.NoError(r, testbed.Expect(b, 1, held))
	require.NoError(r, testbed.Expect(b, 2, MiB))
	require.NoError(r, blocked())
}

func closeDelivers(r *rig.Rig) {
	a, b := r.Pair()
	require.NoError(r, testbed.Send(a, 1, 100*KiB, 100*KiB))
	require.NoError(r, a.SetWriteDeadline(time.Unix(1, 0)))
	require.NoError(r, a.Close(), "neither the peer's Read nor the deadline has a say")

	require.NoError(r, testbed.Expect(b, 1, 100*KiB))
	for range 2 {
		_, err := b.Read(make([]byte, 1))
		require.Equal(r, io.EOF, err)
	}
	require.NoError(r, b.Close())
}

func closeWriteEndsOneDirection(r *rig.Rig) {
	a, b := r.Pair()
	require.NoError(r, testbed.Send(a, 1, 100*KiB, 100*KiB))
	require.NoError(r, rig.CloseWrite(a))
	_, err := a.Write([]byte("x"))
	require.ErrorIs(r, err, syscall.EPIPE)

	got, err := io.ReadAll(b)
	require.NoError(r, err)
	require.True(r, bytes.Equal(testbed.Bytes(1, 100*KiB), got))

	replied := rig.Start(func() error { return errors.Join(testbed.Send(b, 2, MiB, 20*KiB), b.Close()) })
	n, err := io.Copy(testbed.NewStream(2), a)
	require.NoError(r, err)
	require.EqualValues(r, MiB, n)
	require.NoError(r, replied())
}

func closeRacesEveryCall(r *rig.Rig) {
	for round := range 8 {
		a, b := r.Pair()
		var calls sync.WaitGroup
		for _, c := range []net.Conn{a, b} {
			untilClosed := func(call func() error) {
				calls.Go(func() {
					for !errors.Is(call(), net.ErrClosed) {
						time.Sleep(20 * time.Microsecond)
					}
				})
			}
			in, small, large := make([]byte, 10*KiB), make([]byte, 100), make([]byte, 100*KiB)
			untilClosed(func() error { _, err := c.Read(in); return err })
			untilClosed(func() error { _, err := c.Write(small); return err })
			untilClosed(func() error { _, err := c.Write(large); return err })
			untilClosed(func() error {
				rig.InfoOf(r, c)
				rig.StatsOf(r, c)
				return c.SetDeadline(time.Now().Add(rand.N(time.Millisecond)))
			})
			if round%2 == 1 {
				untilClosed(func() error { time.Sleep(time.Millisecond); return rig.CloseWrite(c) })
			}
		}

		time.Sleep(time.Duration(round) * 500 * time.Microsecond)
		closes := make([]error, 4)
		for i, c := range []net.Conn{a, a, b, b} {
			calls.Go(func() { closes[i] = c.Close() })
		}
		calls.Wait()
		for pair := range slices.Chunk(closes, 2) {
			assert.NotEqual(r, errors.Is(pair[0], net.ErrClosed), errors.Is(pair[1], net.ErrClosed), "exactly one Close comes second: %v", pair)
		}
	}
}

func closingUnreadFailsWriter(r *rig.Rig) {
	a, b := r.Pair()
	rig.FillUp(r, a, 1)
	blocked := rig.Start(func() error { return testbed.Send(a, 1, 64*MiB, MiB) })
	require.NoError(r, b.Close())
	err := blocked()
	require.True(r, errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE), "got %v", err)
}

func writesDoNotInterleave(r *rig.Rig) {
	a, b := r.Pair()
	const writers, size = 4, 300 * KiB
	var sends []func() error
	for w := range writers {
		sends = append(sends, rig.Start(func() error { _, err := a.Write(bytes.Repeat([]byte{byte(w)}, size)); return err }))
	}
	got := make([]byte, size)
	for range writers {
		_, err := io.ReadFull(b, got)
		require.NoError(r, err)
		require.Equal(r, size, bytes.Count(got, got[:1]))
	}
	require.NoError(r, rig.All(sends...))
}

func copiesAndVectorsArrive(r *rig.Rig) {
	a, b := r.Pair()
	data := testbed.Bytes(1, MiB)
	sent := rig.Start(func() error {
		vector := net.Buffers{data[:10], nil, data[10:70000], data[70000 : 400*KiB]}
		n, err := conn.WriteBuffers(a, vector)
		assert.EqualValues(r, 400*KiB, n)
		assert.Len(r, vector[0], 10, "the caller's slices are its own")
		m, copyErr := a.(io.ReaderFrom).ReadFrom(struct{ io.Reader }{bytes.NewReader(data[n:])})
		assert.EqualValues(r, MiB-n, m)
		return errors.Join(err, copyErr, rig.CloseWrite(a))
	})
	n, err := b.(io.WriterTo).WriteTo(testbed.NewStream(1))
	require.NoError(r, err)
	require.EqualValues(r, MiB, n)
	require.NoError(r, sent())
	assert.EqualValues(r, MiB, rig.StatsOf(r, b).BytesReceived)
}

func errorsAreThoseOfNet(r *rig.Rig) {
	a, b := r.Pair()
	require.IsType(r, new(net.TCPAddr), a.LocalAddr())
	require.Equal(r, a.LocalAddr().String(), b.RemoteAddr().String())
	_, offersDescriptor := a.(syscall.Conn)
	require.False(r, offersDescriptor && rig.InfoOf(r, a).RDMA, "bytes written to the socket would corrupt the link")

	check := func(op string, cause, err error) {
		r.Helper()
		require.IsType(r, new(net.OpError), err)
		var got *net.OpError
		require.ErrorAs(r, err, &got)
		assert.ErrorIs(r, got.Err, cause)
		assert.Equal(r, op, got.Op)
		assert.Equal(r, errors.Is(cause, os.ErrDeadlineExceeded), got.Timeout())
	}
	one := make([]byte, 1)
	require.NoError(r, a.SetDeadline(time.Unix(1, 0)))
	_, err := a.Read(one)
	check("read", os.ErrDeadlineExceeded, err)
	_, err = a.Write(one)
	check("write", os.ErrDeadlineExceeded, err)

	require.NoError(r, a.Close())
	_, err = a.Read(one)
	check("read", net.ErrClosed, err)
	_, err = a.Write(one)
	check("write", net.ErrClosed, err)
	check("set", net.ErrClosed, a.SetDeadline(time.Time{}))
	check("close", net.ErrClosed, rig.CloseWrite(a))
	check("close", net.ErrClosed, a.Close())
}
