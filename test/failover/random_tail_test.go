package failover

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/testbed"
)

func TestRandomFaultsLoseNoTail(t *testing.T) {
	tails := closeUnderRandomFaults(t, rig.VirtualTime, *faultRuns)
	if *faultRuns >= 100 {
		assert.Greater(t, tails, int64(*faultRuns/10))
	}
}

func TestRandomFaultsLoseNoTailWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) { closeUnderRandomFaults(t, clock, *pollingRuns/2) })
}

// closeUnderRandomFaults has a writer that exits right after Close, and a reader that
// writes all the while. It counts the runs in which Close gave the socket some payload.
func closeUnderRandomFaults(t *testing.T, clock *rig.Clock, runs int) int64 {
	var tails atomic.Int64
	eachSeed(t, clock, runs, func(t *testing.T, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 300))
		b, link, limits := randomBubble(t, clock, onePort, r)
		writer, reader := b.Connect(b.Client)
		process := b.Client
		if r.IntN(2) == 0 {
			writer, reader, process = reader, writer, b.Server
		}
		size, piece, wait := 1+r.IntN(limits.Bytes), soak.Size(r, 64*KiB), soak.Size(r, limits.Pause)
		piece = max(piece, size/100)

		write := func() error {
			time.Sleep(wait)
			if err := testbed.Send(writer, 1, size, piece); err != nil {
				return err
			}
			before := rig.StatsOf(t, writer).TCP.Bytes
			err := writer.Close()
			if errors.Is(err, os.ErrDeadlineExceeded) {
				return nil // It has been told not to exit.
			}
			if rig.StatsOf(t, writer).TCP.Bytes > before {
				tails.Add(1)
			}
			process.Kill()
			return err
		}
		read := func() error {
			defer reader.Close()
			n, err := io.Copy(testbed.NewStream(1), reader)
			if err == nil && n != int64(size) {
				err = fmt.Errorf("%d of %d bytes, and a clean end", n, size)
			}
			return err
		}
		underFaults(b, r, link, write, read, func() error { return chatter(reader, wait/20) })
	})
	t.Logf("%d of %d runs had a tail", tails.Load(), runs)
	return tails.Load()
}

// chatter writes until the connection ends, which is no error.
func chatter(c net.Conn, every time.Duration) error {
	for range 40 {
		if _, err := c.Write(make([]byte, 100)); err != nil {
			break
		}
		time.Sleep(every)
	}
	return nil
}
