package engine_test

import (
	"io"
	"math"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

// onSocket runs test with an engine that has just failed over.
func onSocket(t *testing.T, test func(*player)) {
	play(t, 0, script(recordStep(wire.Switch, 0)), func(p *player) {
		require.EqualValues(p, 1, p.owner.failovers.Load())
		test(p)
	})
}

// The peer has had both verdicts, and has already lost the new link.
func TestSwitchMayOvertakeTheReturn(t *testing.T) {
	onSocket(t, func(p *player) {
		require.NoError(p, p.engine.SendLine([]byte("yes"), true))
		p.do(step{appWrite, 0, 30})
		p.settle(time.Second)
		require.Zero(p, p.received, "payload must wait for the peer's verdict")

		link := p.newLink()
		p.do(recordStep(wire.Switch, 0))
		p.settle(time.Second)
		p.engine.Rejoin(link)
		p.settle(time.Second)
		require.EqualValues(p, 2, p.owner.failovers.Load())
		require.Equal(p, p.written, p.received)
		p.do(fin)
		p.readSome(1)
		require.Equal(p, io.EOF, p.lastErr)
	})
}

func TestPeerCannotGrowTheWindowPastItsCap(t *testing.T) {
	onSocket(t, func(p *player) {
		for range 20 {
			p.do(recordStep(wire.Data, 0).flip(1, wire.Blocked))
			require.Equal(p, 1, p.readSome(1))
		}
		p.do(recordStep(wire.Probe, 0)) // for an answer with the new limit
		p.settle(time.Second)
		for err := error(nil); err == nil && p.sent < 8<<20; {
			_, err = p.socket.Write(p.record(wire.Data, wire.MaxBody))
		}
		require.EqualValues(p, 2<<20, uint64(p.engine.Stats().Received)-p.read)
	})
}

func TestEndlessWindowWithoutAcknowledgementsCostsTwoMiB(t *testing.T) {
	onSocket(t, func(p *player) {
		_, err := p.socket.Write((&wire.Record{Type: wire.Update, Limit: math.MaxUint64}).Append(nil))
		require.NoError(p, err)
		require.NoError(p, p.engine.Bytes.SetWriteDeadline(time.Now().Add(time.Minute)))
		n, err := p.engine.Bytes.Write(make([]byte, 3<<20))
		require.ErrorIs(p, err, os.ErrDeadlineExceeded)
		require.Equal(p, 2<<20, n)
	})
}

func TestLinesForAPeerThatDoesNotReadAreBounded(t *testing.T) {
	onSocket(t, func(p *player) {
		var err error
		for i := 0; i < 100 && err == nil; i++ {
			err = p.engine.SendLine(make([]byte, wire.MaxLine), false)
			time.Sleep(time.Second)
		}
		require.ErrorIs(p, err, net.ErrClosed)
	})
}
