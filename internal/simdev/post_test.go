package simdev

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

func TestSendsFillReceivesInOrder(t *testing.T) {
	eachRC(t, func(r *rig, _ Profile) {
		first, second := r.b.recv(8), r.b.recv(8)
		second.ID, second.Addr = 101, second.Addr+8
		require.NoError(r, r.b.qp.Post([]verbs.Recv{first, second}, nil, nil))
		copy(r.a.buf.bytes, "hello")
		r.a.post(r.a.send(5), r.a.send(2))
		r.a.polls(verbs.Success, verbs.Success)
		assert.Equal(r, []verbs.Completion{{ID: 100, Len: 5}, {ID: 101, Len: 2}}, r.b.polls(verbs.Success, verbs.Success))
		assert.Equal(r, "hello\x00\x00\x00he\x00", string(r.b.buf.bytes[:11]))
	})
}

func TestSendSlotsFreeOnlyWhenALaterCompletionIsPolled(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		quiet, signalled := r.a.write(0, 0, 0), r.a.write(0, 0, 0)
		quiet.Flags = 0
		r.a.post(quiet, signalled)
		for range r.a.qp.Caps().SendDepth - 2 {
			r.a.post(quiet)
		}
		require.Equal(r, p.PostErrno, r.a.try(quiet), "all were delivered, but none polled")

		r.a.polls(verbs.Success)
		r.a.post(quiet, quiet)
		r.a.receive(1)
		r.b.post(r.b.send(1))
		r.a.polls(verbs.Success)
		require.Equal(r, p.PostErrno, r.a.try(signalled), "a reply frees nothing")
		r.violated("send queue overfilled", "send queue overfilled")
	})
}

func TestReceiveSlotsFreeOnlyWhenPolled(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		r.b.receive(depth)
		r.a.post(r.a.send(1))
		require.Equal(r, p.PostErrno, r.b.qp.Post([]verbs.Recv{r.b.recv(1)}, nil, nil))
		r.violated("receive queue overfilled")
		r.b.polls(verbs.Success)
		r.b.receive(1)
	})
}

func TestSendWithoutAReceiveIsFatal(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		r.a.receive(1)
		r.a.post(r.a.send(1))
		r.violated("found no receive")
		if p.IWARP {
			r.a.polls(verbs.Flushed, verbs.Flushed)
			r.b.event(verbs.EventQPFatal, qpTag)
			r.b.expect(verbs.CMDisconnected)
		} else {
			r.a.polls(verbs.RNRRetryExceeded, verbs.Flushed)
		}
	})
}

func TestReceiveThatIsTooSmallEndsBothSides(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		require.NoError(r, r.b.qp.Post([]verbs.Recv{r.b.recv(4), r.b.recv(8)}, nil, nil))
		copy(r.a.buf.bytes, "hello")
		r.a.post(r.a.send(5), r.a.send(1))
		r.violated("too small")
		r.a.polls(verbs.RemoteInvalidRequest, verbs.Flushed)
		assert.EqualValues(r, uint32(garbageLen), r.b.polls(verbs.LocalLengthError, verbs.Flushed)[0].Len)
		assert.Zero(r, r.b.buf.bytes[0])
	})
}

func TestOnIWARPTheDiallerSendsFirst(t *testing.T) {
	runConnected(t, IRDMA(), func(r *rig) {
		r.a.receive(1)
		r.b.post(r.b.send(1))
		r.violated("the dialler must send first")
		r.b.polls(verbs.LocalOperationError)
	})
}

func TestRequestsThatPostRefuses(t *testing.T) {
	runConnected(t, IRDMA(), func(r *rig) {
		for want, c := range map[string]struct {
			verbs.Send
			error
		}{
			"exceed the limit of 16": {verbs.Send{Op: verbs.OpSend, Flags: verbs.Inline, Len: 17}, syscall.ENOMEM},
			"out of bounds":          {verbs.Send{Op: verbs.OpSend, Flags: verbs.Inline, Addr: 20, Len: 13}, syscall.EINVAL},
			"inline READ":            {verbs.Send{Op: verbs.OpRead, Flags: verbs.Inline, Len: 1}, syscall.EINVAL},
			"unknown opcode":         {verbs.Send{Op: 3}, syscall.EINVAL},
		} {
			assert.Equal(r, c.error, r.a.qp.Post(nil, []verbs.Send{c.Send}, make([]byte, 32)))
			r.violated(want)
		}
		fresh := r.a.another()
		assert.Equal(r, syscall.EINVAL, fresh.qp.Post([]verbs.Recv{fresh.recv(1)}, nil, nil))
		assert.Equal(r, syscall.EINVAL, fresh.try(fresh.send(1)))
		r.violated("before INIT", "before RTS")
	})
}

func TestMessageOverTheLargestFails(t *testing.T) {
	p := MLX5()
	p.MaxMessage = 100
	runConnected(t, p, func(r *rig) {
		r.b.receive(2)
		r.a.post(r.a.send(100), r.a.send(101))
		r.violated("largest message")
		r.a.polls(verbs.Success, verbs.LocalLengthError)
	})
}

func TestOnlyInlineBytesAreCopiedDuringPost(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.SetLink(Link{Latency: time.Millisecond})
		second := r.b.recv(3)
		second.Addr += 3
		require.NoError(r, r.b.qp.Post([]verbs.Recv{r.b.recv(3), second}, nil, nil))
		data := r.a.buf.bytes[:3]
		copy(data, "old")
		require.NoError(r, r.a.qp.Post(nil, []verbs.Send{{Op: verbs.OpSend, Flags: verbs.Inline, Len: 3}, r.a.send(3)}, data))
		copy(data, "new")
		r.a.wait()
		assert.Equal(r, "oldnew", string(r.b.buf.bytes[:6]))
	})
}

func TestErrorStateCompletesEverythingEvenIfUnsignalled(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		r.Mute()
		quiet := r.a.send(1)
		quiet.Flags = 0
		r.a.receive(1)
		r.a.post(quiet)
		r.a.stop()
		r.a.polls(verbs.Flushed, verbs.Flushed)
		if err := r.a.try(quiet); p.RefusesWhenDead {
			assert.Equal(r, syscall.EINVAL, err)
			r.a.polls()
		} else {
			assert.NoError(r, err)
			r.a.polls(verbs.Flushed)
		}
	})
}

func TestOverrunRuinsTheQueue(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		r.b.newQueues(2)
		r.connect(r.a, r.b)
		r.b.receive(3)
		r.a.post(r.a.send(1), r.a.send(1), r.a.send(1))
		r.violated("overrun at depth 2")
		r.b.event(verbs.EventCQError, cqTag)
		r.b.event(verbs.EventQPFatal, qpTag)
		r.b.polls(verbs.Success, verbs.Success)
		_, err := r.b.cq.Wait(make([]verbs.Completion, 1))
		assert.Equal(r, syscall.EOVERFLOW, err)
	})
}

func TestCompletionsOfADestroyedQueuePair(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		r.a.post(r.a.write(0, 0, 0))
		r.close(r.a.qp)
		if p.Leftovers == Scrubbed {
			r.a.polls()
			return
		}
		if r.a.polls(verbs.Success); p.Leftovers == Dangling {
			r.violated("destroyed queue pair")
		}
	})
}

func TestInterruptEndsWaitsUntilResume(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		waits := func(want time.Duration) {
			began := time.Now()
			n, err := r.a.cq.Wait(make([]verbs.Completion, 1))
			require.NoError(r, err)
			assert.Zero(r, n)
			assert.Equal(r, want, time.Since(began))
		}
		time.AfterFunc(time.Second, func() {
			r.a.cq.Interrupt()
			r.a.cq.Resume()
		})
		waits(time.Second)
		time.AfterFunc(time.Second, r.a.cq.Interrupt)
		waits(time.Second)
		waits(0)
	})
}

func TestPollOrCloseDuringAWaitIsAViolation(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		r.close(r.a.qp)
		result := make(chan error)
		go func() {
			_, err := r.a.cq.Wait(make([]verbs.Completion, 1))
			result <- err
		}()
		time.Sleep(time.Second)
		r.a.polls()
		r.close(r.a.cq)
		assert.Equal(r, syscall.EBADF, <-result)
		r.violated("overlapping calls", "Close overlaps", "Wait after Close")
	})
}

func TestExchangeOnTheZeroLinkDoesNotAllocate(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		recvs, sends, out := []verbs.Recv{r.b.recv(64)}, []verbs.Send{r.a.send(64)}, make([]verbs.Completion, 1)
		completions := 0
		assert.Zero(r, testing.AllocsPerRun(99, func() {
			_ = r.b.qp.Post(recvs, nil, nil)
			_ = r.a.qp.Post(nil, sends, nil)
			sent, _ := r.a.cq.Poll(out)
			received, _ := r.b.cq.Poll(out)
			completions += sent + received
		}))
		assert.Equal(r, 200, completions)
	})
}
