//go:build linux && cgo

package verbs

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// armAsQedr does what qedr's provider does in a poll that finds something: it arms the
// queue, unbeknown to its user. The queue must be empty.
func armAsQedr(t *testing.T, cq *completionQueue) {
	twin := &completionQueue{out: make([]Completion, 1)}
	twin.waiter.cq = cq.waiter.cq
	require.False(t, twin.pollOrArm(0))
}

func unreadEvents(t *testing.T, cq *completionQueue) (n int) {
	for event := make([]byte, 8); ; n++ {
		if _, err := unix.Read(int(cq.cq.channel.fd), event); err != nil {
			require.Equal(t, syscall.EAGAIN, err)
			return n
		}
		cq.waiter.unacked++
	}
}

// A stream wakes its reader, which from then on finds a completion at every poll.
func TestDeviceEventsDoNotPileUpWhereEachPollArms(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		const frames = 20
		stream := func(handled bool) (unread int) {
			r.dev.(*device).rearms = handled
			client, server := r.connect(testCaps)
			cq, out := server.cq.(*completionQueue), make([]Completion, 1)
			cq.out = out
			require.False(t, cq.pollOrArm(0))
			for range frames {
				server.postRecv(server.buf.recv(1, 0, 64))
				client.send("frame", Signalled)
				client.succeed(1)
				rearms := cq.waiter.armed
				require.Eventually(t, func() bool { n, _ := cq.Poll(out); return n == 1 }, patience, time.Millisecond)
				if rearms {
					armAsQedr(t, cq)
				}
			}
			return unreadEvents(t, cq)
		}
		assert.Greater(t, stream(false), frames/2, "the imitation must show the fault")
		assert.LessOrEqual(t, stream(true), 1)
	})
}

func TestDeviceLosesNoWakeUpWhenEventsAreTakenOnWaking(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		const rounds = 500
		r.dev.(*device).rearms = true
		client, server := r.connect(testCaps)
		ping, pong := newPlayer(client), newPlayer(server)
		defer time.AfterFunc(patience, func() { client.cq.Interrupt(); server.cq.Interrupt() }).Stop()

		done := make(chan error, 1)
		go func() { done <- pong.echo(rounds) }()
		for range rounds {
			require.NoError(t, ping.roundTrip())
		}
		require.NoError(t, receive(t, done))
	})
}
