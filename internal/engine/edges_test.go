package engine_test

import (
	"bytes"
	"context"
	"io"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// The peer's Fin overtakes its last frame, which holds a Put for the library.
func TestPutInTheFrameThatEndsTheStreamIsDone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &itemPlayer{peer: newPeer(t, simdev.MLX5(), false, true)}
		p.memory = must(p.pool.Get(5 * windowSize))
		defer p.memory.Release()
		p.do(step{appExpose, 1})
		p.catchUp(3 * time.Millisecond)
		p.calls.Wait()

		it := wire.Item{Tag: wire.Do, Mode: uint8(wire.Put), Payload: 8, Args: [wire.MaxArgs]uint64{p.window, 0, 8}}
		p.toSend.Write(append(it.Append(nil), "12345678"...))
		fin := wire.Record{Type: wire.Fin, Flags: wire.Closed, Offset: p.sent + uint64(p.toSend.Len()), Ack: p.received, Limit: p.received + 256<<10}
		must(p.socket.Write(fin.Append(nil)))
		p.settle(time.Millisecond)
		p.flush()
		p.settle(100 * time.Millisecond)

		_, _, err := p.engine.Messages.Receive(context.Background(), nil)
		require.Equal(t, io.EOF, err)
		assert.Equal(t, "12345678", string(p.memory.Bytes[3*windowSize:][:8]))
	})
}

// A Fin, and then a frame that claims bytes in a place that a stream never gives.
func TestFalsePlaceIsNotCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPeer(t, simdev.MLX5(), false, false)
		must(p.socket.Write((&wire.Record{Type: wire.Fin, Flags: wire.Closed, Offset: 100, Limit: 256 << 10}).Append(nil)))
		p.settle(time.Millisecond)
		p.post(rdma.Send{Op: rdma.OpSend}, p.frame(wire.OpPlaced, 100))
		p.settle(100 * time.Millisecond)
		_, err := p.engine.Bytes.Read(make([]byte, 10))
		assert.ErrorIs(t, err, syscall.EPROTO)
		assert.Zero(t, p.engine.Stats().Received)
	})
}

// A Write waits for its pinned chunks; the peer then declines staging, and pauses.
func TestWriterHearsOfDeclinedStaging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPeer(t, simdev.MLX5(), false, false)
		go func() { _, _ = p.engine.Bytes.Read(make([]byte, 1)) }() // It has the role of poller.
		time.Sleep(time.Second)
		var written uint64
		write := func(n int) chan error {
			done := make(chan error, 1)
			go func() { _, err := p.engine.Bytes.Write(streamAt(written, n)); written += uint64(n); done <- err }()
			synctest.Wait()
			return done
		}
		require.NoError(t, <-write(64<<10))
		p.sim.Fail("Register", nil, -1)
		var done chan error
		for range 3 {
			done = write(64 << 10)
			if len(done) == 0 {
				break
			}
		}
		require.Empty(t, done, "the Write must be waiting for a chunk")
		p.settle(time.Millisecond)
		require.True(t, p.announced)
		frame := p.frame(wire.OpTarget, 0)
		p.post(rdma.Send{Op: rdma.OpSend}, wire.AppendTarget(frame[:wire.HeaderSize], 0, 0, 0))
		time.Sleep(3 * time.Millisecond)
		assert.Len(t, done, 1, "the byte window has room, and nothing is lent any more")
		p.sim.Fail("Register", nil, 0)
		p.engine.Abort()
	})
}

func TestRecordsDoNotAllocate(t *testing.T) {
	onSocket(t, func(p *player) {
		batch := bytes.Repeat(p.record(wire.Update, 0), 1000)
		perBatch := testing.AllocsPerRun(5, func() {
			must(p.socket.Write(batch))
			time.Sleep(time.Millisecond)
		})
		assert.Less(t, perBatch, 100.0, "allocations for 1,000 records")
	})
}
