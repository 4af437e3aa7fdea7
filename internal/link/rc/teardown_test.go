package rc

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/rdma"
)

func TestBuffersInFlightStayRetainedAndPinnedUntilRelease(t *testing.T) {
	for name, stops := range map[string]bool{"the device stops": true, "the device refuses": false} {
		t.Run(name, func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, b *end) {
				const size = 1 << 20
				_, place := b.expose(make([]byte, size))
				put, placed := a.newPart(make([]byte, size)), a.newPart(make([]byte, size))
				a.fabric.Mute()
				a.takes(maxTransfer)(a.Put(place, put.Bytes, put))
				a.stream.Out.AppendPart(placed, place, true)
				a.Transmit()
				if !stops {
					a.sim.Fail("Modify ERR", nil, -1)
				}

				a.StopSending()
				assert.Equal(t, stops, a.Disconnect())
				a.Drain()
				a.stream.Release()
				a.Destroy()
				assert.Empty(t, a.fetched)
				assert.True(t, retained(put))
				assert.True(t, retained(placed))
				assert.GreaterOrEqual(t, a.pinned(), int64(2*size))

				a.Release()
				a.released = true
				assert.False(t, retained(put) || retained(placed))
				assert.Zero(t, a.pinned())
			})
		})
	}
}

func TestStoppedLinkStartsNothing(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		_, place := b.expose([]byte("."))
		before := a.fabric.Requests()
		a.StopSending()
		a.write(pattern(rdma.ChunkSize))
		a.takes(0)(a.Put(place, []byte("x"), buffer.Part{}))
		a.Transmit()
		assert.False(t, a.CanOpen())
		assert.False(t, a.stream.Out.HoldsPinned())
		assert.Equal(t, before, a.fabric.Requests())
	})
}

func TestDrainDeliversAllThatHadArrived(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		for _, word := range []string{"one ", "two ", "three"} {
			a.write([]byte(word))
			a.Transmit()
			if word == "one " {
				b.readWaiting(1) // That leaves a backlog, and the others in the queue.
			}
		}
		b.StopSending()
		require.True(t, b.Disconnect())
		b.Drain()
		b.wantRead([]byte("ne two three"))
		assert.False(t, b.work.Has(due.LinkFailed), "flushed requests are to be expected")
	})
}

func TestCloseKillsThePeersKeys(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		b.expose([]byte("."))
		a.borrowEverything()
		require.Equal(t, 2, b.sim.Live().Windows)
		b.tearDown()
		assert.Zero(t, b.sim.Live().Windows)
	})
}

func TestEveryKindOfFailureIsMarked(t *testing.T) {
	send := func(a *end) {
		a.write([]byte("x"))
		a.Transmit()
	}
	event := func(a *end) { (<-a.events)() }
	for name, c := range map[string]struct {
		happen        func(a *end)
		isSymptomOnly bool
	}{
		"a batch is refused": {happen: func(a *end) { a.sim.Fail("Post", nil, 1); send(a) }},
		"a frame is refused": {happen: func(a *end) { a.sim.Fail("Post", nil, 1); a.SendAtOnce([]byte("x")) }},
		"a bind is refused": {happen: func(a *end) {
			a.sim.Fail("Bind Window", nil, 1)
			a.windowKey(a.newPart([]byte("."))).Done()
		}},
		"a poll fails":          {happen: func(a *end) { send(a.peer); a.sim.Fail("Poll", syscall.EIO, 1); a.poll() }},
		"a request fails":       {happen: func(a *end) { a.fabric.BreakAfter(1); send(a); a.Wait(); a.Process(false) }},
		"the device is removed": {happen: func(a *end) { a.sim.Remove(a.Port().Device); event(a) }},
		"the peer lets go":      {func(a *end) { a.peer.tearDown(); event(a) }, true},
		"a request is flushed":  {func(a *end) { a.qp.Stop(); a.poll() }, true},
	} {
		t.Run(name, func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, _ *end) {
				c.happen(a)
				assert.True(t, a.work.Has(due.LinkFailed))
				isSymptomOnly, err := a.Failure()
				assert.Error(t, err)
				assert.Equal(t, c.isSymptomOnly, isSymptomOnly)
			})
		})
	}
}

func TestEventExplainsAStoppedLinkButNotADrainedOne(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, _ *end) {
		a.StopSending()
		a.sim.Remove(a.Port().Device)
		event := <-a.events
		event()
		assert.Equal(t, due.LinkFailed, a.takeDue())
		_, err := a.Failure()
		assert.ErrorIs(t, err, rdma.ErrDeviceRemoved)

		a.Drain()
		event()
		assert.Zero(t, a.takeDue())
	})
}

func TestLinkThatFailsBeforeItIsAttachedLetsGoAtOnce(t *testing.T) {
	simulateUnattached(t, simdev.MLX5(), func(t *testing.T, a, b *end) {
		verdict := make(chan struct{})
		go func() {
			defer close(verdict)
			b.Discard()
			time.Sleep(time.Second)
			synctest.Wait()
			assert.Zero(t, a.sim.Live().QPs)
		}()
		a.Await(verdict)

		a.attach()
		assert.Equal(t, due.LinkFailed, a.takeDue())
		_, err := a.Failure()
		assert.ErrorIs(t, err, rdma.ErrDisconnected)
		assert.True(t, a.Disconnect())
		a.Drain()
	})
}

func TestStoppedLinkSendsNothingAtOnce(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, _ *end) {
		a.StopSending()
		assert.False(t, a.SendAtOnce([]byte("x")))
	})
}
