package failover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/testbed"
)

func connectMessages(want rig.Carrier, b *rig.Bubble) (client, server *conn.MessageConn) {
	own, accepted := b.SocketsFrom(b.Client)
	require.NoError(b, rig.All(
		func() (err error) { client, err = b.Client.MessageClient(b.Context(), own); return err },
		func() (err error) { server, err = b.Server.MessageServer(b.Context(), accepted); return err },
	))
	require.Equal(b, want == rig.RDMA, client.Info().RDMA)
	require.Equal(b, want == rig.RDMA, server.Info().RDMA)
	return client, server
}

// A messenger makes one kind of call again and again, with random pauses and
// time-outs.
type messenger struct {
	*conn.MessageConn
	from   *rig.Process
	rand   *rand.Rand
	limits soak.Limits
}

// persist repeats a call until it is not cut short by a time-out of its own.
func (m messenger) persist(call func(context.Context) error) error {
	for {
		time.Sleep(oneOf(m.rand, 0, soak.Size(m.rand, m.limits.Pause)))
		wait := oneOf(m.rand, m.limits.Stall, soak.Size(m.rand, m.limits.Pause))
		ctx, cancel := context.WithTimeout(context.Background(), wait)
		err := call(ctx)
		if cancel(); wait == m.limits.Stall || !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}
}

func (m messenger) sendAll(sizes []int) error {
	for i, size := range sizes {
		err := m.persist(func(ctx context.Context) error {
			if m.rand.IntN(2) == 0 {
				return m.Send(ctx, testbed.Bytes(i, size))
			}
			body, err := m.from.Alloc(size)
			if err != nil {
				return err
			}
			copy(body.Bytes(), testbed.Bytes(i, size))
			if err = m.SendBuffer(ctx, []byte("header"), body); err != nil {
				return errors.Join(err, body.Release())
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("sending message %d: %w", i, err)
		}
	}
	return nil
}

func (m messenger) receiveAll(sizes []int) error {
	for i, size := range sizes {
		err := m.persist(func(ctx context.Context) error {
			if m.rand.IntN(2) == 0 {
				p := make([]byte, size)
				n, err := m.ReceiveInto(ctx, p)
				if err != nil {
					return err
				}
				return rig.CheckBytes(p[:n], i, size)
			}
			body, err := m.Receive(ctx)
			if err != nil {
				return err
			}
			return errors.Join(rig.CheckBytes(body.Bytes(), i, size), body.Release())
		})
		if err != nil {
			return fmt.Errorf("receiving message %d of %d bytes: %w", i, size, err)
		}
	}
	return nil
}

// operate puts, adds and gets. Only a put may have an unknown outcome.
func (m messenger) operate(ctx context.Context, h conn.Handle, sizes []int) error {
	for i, size := range sizes {
		time.Sleep(soak.Size(m.rand, m.limits.Pause))
		put, got := testbed.Bytes(i, size), make([]byte, size)
		err := conn.ErrUnknownOutcome
		for errors.Is(err, conn.ErrUnknownOutcome) && ctx.Err() == nil {
			err = errors.Join(m.Put(ctx, h, 8, put), m.Flush(ctx))
		}
		old, addErr := m.FetchAdd(ctx, h, 0, 1)
		if err = errors.Join(err, addErr, m.Get(ctx, h, 8, got)); err != nil {
			return err
		}
		if old != uint64(i) || !bytes.Equal(put, got) {
			return fmt.Errorf("round %d found a count of %d, or other bytes than the %d it had put", i, old, size)
		}
	}
	return nil
}

// batch puts and gets segments of a window that is its alone. A batch that has timed
// out is made again, and only a time-out may make one fail.
func (m messenger) batch(h conn.Handle, rounds int) (err error) {
	local, err := m.from.Alloc(h.Size())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, local.Release()) }()
	window := make([]byte, h.Size()) // This is what the peer's must hold.
	for round := range rounds {
		segments := rig.RandomSegments(m.rand, 1+m.rand.IntN(40), 1+h.Size()/8, h.Size())
		want := testbed.Bytes(round, h.Size())
		copy(local.Bytes(), want)
		if err := m.persist(func(ctx context.Context) error { return m.PutBatch(ctx, h, local, segments) }); err != nil {
			return err
		}
		for _, s := range segments {
			copy(window[s.Remote:][:s.Size], want[s.Local:])
		}

		segments = rig.RandomSegments(m.rand, 1+m.rand.IntN(40), 1+h.Size()/8, h.Size())
		if err := m.persist(func(ctx context.Context) error { return m.GetBatch(ctx, h, local, segments) }); err != nil {
			return err
		}
		for _, s := range segments {
			copy(want[s.Local:][:s.Size], window[s.Remote:])
		}
		if !bytes.Equal(want, local.Bytes()) {
			return fmt.Errorf("round %d got other bytes than the batches had put", round)
		}
	}
	return nil
}

func TestRandomFaultsLoseNoMessageOrOperation(t *testing.T) {
	sendUnderRandomFaults(t, rig.VirtualTime, onePort, *faultRuns/4)
}

func sendUnderRandomFaults(t *testing.T, clock *rig.Clock, between hosts, runs int) *tally {
	seen := new(tally)
	eachSeed(t, clock, runs, func(t *testing.T, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 200))
		b, link, limits := randomBubble(t, clock, between, r)
		var client, server *conn.MessageConn
		seen.sometimesLate(b, r, between, func(want rig.Carrier) { client, server = connectMessages(want, b) })
		ctx, cancel := context.WithTimeout(t.Context(), limits.Stall)
		defer cancel()
		expose := func() conn.Handle {
			memory, err := b.Server.Alloc(8 + limits.Bytes)
			require.NoError(t, err)
			clear(memory.Bytes())
			window, err := server.Expose(ctx, memory, rig.MayAll)
			require.NoError(t, err)
			return window.Handle()
		}
		forOperations, forBatches := expose(), expose()

		sizes := make([]int, 1+r.IntN(8))
		for i := range sizes {
			sizes[i] = oneOf(r, soak.Size(r, limits.Bytes), 1+r.IntN(limits.Bytes))
		}
		on := func(c *conn.MessageConn, p *rig.Process) messenger {
			return messenger{c, p, rand.New(rand.NewPCG(seed, r.Uint64())), limits}
		}
		callers := []messenger{
			on(client, b.Client), on(server, b.Server), on(client, b.Client), on(server, b.Server), on(client, b.Client), on(client, b.Client),
		}
		underFaults(b, r, link,
			func() error { return callers[0].sendAll(sizes) }, func() error { return callers[1].sendAll(sizes) },
			func() error { return callers[2].receiveAll(sizes) }, func() error { return callers[3].receiveAll(sizes) },
			func() error { return callers[4].operate(ctx, forOperations, sizes) },
			func() error { return callers[5].batch(forBatches, 1+len(sizes)/2) })

		_ = client.Close() // It may give up on a slow path.
		_, err := server.Receive(ctx)
		require.Equal(t, io.EOF, err)
		seen.addRun(server.Stats())
		require.NoError(t, server.Close())
		clock.Settle(t, time.Minute, func() bool { return b.Client.Stats().Buffers+b.Server.Stats().Buffers == 0 })
		require.Zero(t, b.Client.Stats().Buffers+b.Server.Stats().Buffers)
	})
	t.Log(seen)
	return seen
}
