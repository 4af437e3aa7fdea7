package failover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/testbed"
)

func wantEnd(ctx context.Context, c *conn.MessageConn) error {
	if err := c.Discard(ctx); !errors.Is(err, io.EOF) {
		return errors.Join(errors.New("the messages did not end"), err)
	}
	return nil
}

func TestBreakAtEveryStepKeepsQueuedOffers(t *testing.T) {
	breakMessagesAtEveryStep(t, rig.VirtualTime, breakages, runsOfOffers(4))
}

// Close waits 100 ms for an answer first, so the steps here are requests and not instants.
func TestBreakAtEveryStepKeepsOffersThatCloseForces(t *testing.T) {
	breakMessagesAtEveryStep(t, rig.VirtualTime, breakages[:4], runsOfOffers(2))
}

// runsOfOffers has the client's offers answered in turn, answered ahead and declined. The server
// then sends four and closes, and the client receives only so many of those before that is over.
func runsOfOffers(beforeClose int) messageScript {
	replies := []int{8, 9, 10, 11}
	return func(r *rig.MessageRig, a, b *conn.MessageConn) func() {
		const n = 40 * KiB
		send := func(c *conn.MessageConn, p *rig.Party, seeds ...int) (err error) {
			for _, seed := range seeds {
				err = errors.Join(err, c.SendBuffer(r.Ctx, nil, r.Alloc(p, seed, n)))
			}
			return err
		}
		expect := func(c *conn.MessageConn, seeds ...int) (err error) {
			for _, seed := range seeds {
				err = errors.Join(err, r.Expect(c, seed, n))
			}
			return err
		}
		return func() {
			served := rig.Start(func() error {
				err := errors.Join(b.Discard(r.Ctx), expect(b, 2, 3, 4), b.Discard(r.Ctx), r.Expect(b, 6, 9), expect(b, 7), wantEnd(r.Ctx, b))
				err = errors.Join(err, send(b, r.Server, replies...))
				if closeErr := b.Close(); !errors.Is(closeErr, os.ErrDeadlineExceeded) { // A silent path outlasts its wait.
					err = errors.Join(err, closeErr)
				}
				return err
			})
			require.NoError(r, errors.Join(
				send(a, r.Client, 1, 2, 3, 4, 5), a.Send(r.Ctx, testbed.Bytes(6, 9)), send(a, r.Client, 7), a.CloseWrite(),
				expect(a, replies[:beforeClose]...), served(), expect(a, replies[beforeClose:]...), wantEnd(r.Ctx, a)))
			<-a.Done()
			require.Equal(r, io.EOF, a.Err())
		}
	}
}

func TestDoneTellsOfAKilledPeerButNotOfAFailover(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		rig.RemoveServerDevice(b)
		b.AwaitMessages(false, client, server)
		require.NoError(b, client.Err())

		b.Server.Kill()
		rig.Within(b, client.Done())
		assert.ErrorIs(b, client.Err(), syscall.ECONNRESET)
	})
}

// sendNumbered sends messages whose headers say how to check them, and in which order they come.
func (m messenger) sendNumbered(sender int, sizes []int) error {
	for i, size := range sizes {
		body, err := m.from.Alloc(size)
		if err != nil {
			return err
		}
		copy(body.Bytes(), testbed.Bytes(sender+i, size))
		err = m.persist(func(ctx context.Context) error { return m.SendBuffer(ctx, []byte{byte(sender), byte(i)}, body) })
		if err != nil {
			return fmt.Errorf("sending message %d: %w", i, errors.Join(err, body.Release()))
		}
	}
	return nil
}

// receiveNumbered receives in every way, until the peer's messages end.
func (m messenger) receiveNumbered(senders int, sizes []int) error {
	next := make([]int, senders)
	for {
		var sender, i int
		var body conn.Buffer
		err := m.persist(func(ctx context.Context) (err error) {
			body, err = m.ReceiveBuffer(ctx, func(header []byte, size int) (chosen conn.Buffer) {
				sender, i = int(header[0]), int(header[1])
				if m.rand.IntN(8) == 0 {
					chosen, _ = m.from.Alloc(size) // Without one the library chooses.
				}
				return chosen
			})
			return err
		})
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			err = errors.Join(rig.CheckBytes(body.Bytes(), sender+i, sizes[i]), body.Release())
		}
		if err != nil || i != next[sender] {
			return errors.Join(fmt.Errorf("message %d of sender %d, when %d was due", i, sender, next[sender]), err)
		}
		next[sender]++
	}
	for sender, received := range next {
		if received != len(sizes) {
			return fmt.Errorf("%d of sender %d's %d messages", received, sender, len(sizes))
		}
	}
	return nil
}

// discardAll discards until the peer's messages end, and checks how many there were.
func (m messenger) discardAll(count int) error {
	for range count {
		if err := m.persist(m.Discard); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), m.limits.Stall)
	defer cancel()
	return wantEnd(ctx, m.MessageConn)
}

func TestRandomFaultsLoseNoQueuedOffer(t *testing.T) {
	clock, seen := rig.VirtualTime, new(tally)
	eachSeed(t, clock, *faultRuns/4, func(t *testing.T, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 300))
		b, link, limits := randomBubble(t, clock, onePort, r)
		var client, server *conn.MessageConn
		seen.sometimesLate(b, r, onePort, func(want rig.Carrier) { client, server = connectMessages(want, b) })
		sizes := make([]int, 1+r.IntN(6))
		for i := range sizes {
			sizes[i] = oneOf(r, soak.Size(r, limits.Bytes), 1+r.IntN(limits.Bytes))
		}
		on := func(c *conn.MessageConn, p *rig.Process) messenger {
			return messenger{c, p, rand.New(rand.NewPCG(seed, r.Uint64())), limits}
		}
		senders := []messenger{on(client, b.Client), on(client, b.Client), on(client, b.Client)}
		receiver, replier, discarder := on(server, b.Server), on(server, b.Server), on(client, b.Client)
		underFaults(b, r, link,
			func() error {
				err := rig.InParallel(len(senders), len(senders), func(i int) error { return senders[i].sendNumbered(i, sizes) })
				return errors.Join(err, client.CloseWrite())
			},
			func() error { return receiver.receiveNumbered(len(senders), sizes) },
			func() error { return errors.Join(replier.sendAll(sizes), server.CloseWrite()) },
			func() error { return discarder.discardAll(len(sizes)) })

		seen.addRun(server.Stats())
		_, _ = client.Close(), server.Close() // They may give up on a slow path.
		time.Sleep(time.Minute)
		require.Zero(t, b.Client.Stats().Buffers+b.Server.Stats().Buffers)
	})
	t.Log(seen)
}
