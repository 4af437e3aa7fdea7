package simdev

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

func TestCutPathFailsOnlyASenderAfterTheRetryTime(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.SetRetryTime(time.Second)
		r.Cut()
		r.b.receive(2)
		began := time.Now()
		r.a.post(r.a.send(1), r.a.send(1))
		assert.Equal(r, verbs.RetryExceeded, r.a.wait().Status)
		assert.Equal(r, time.Second, time.Since(began))
		r.a.polls(verbs.Flushed)
		r.b.polls()
	})
}

func TestMutedPathHoldsRequestsUntilRepair(t *testing.T) {
	eachRC(t, func(r *rig, _ Profile) {
		r.Mute()
		r.b.receive(1)
		r.a.post(r.a.send(1))
		time.Sleep(time.Hour)
		r.a.polls()
		r.b.polls()
		r.Repair()
		r.a.polls(verbs.Success)
		r.b.polls(verbs.Success)
	})
}

func TestPortThatIsDownCarriesNothing(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.b.SetPortState(r.b.name, verbs.PortDown)
		r.b.event(verbs.EventPortError, 0)
		r.b.receive(1)
		r.a.post(r.a.send(1))
		r.b.polls()
		r.b.SetPortState(r.b.name, verbs.PortActive)
		r.b.polls()
		time.Sleep(ackUnit<<ackTimeout + time.Millisecond) // The request is then resent.
		r.b.polls(verbs.Success)
	})
}

func TestBrokenRequestMayHaveBeenDelivered(t *testing.T) {
	for n, arrived := range map[int]int{1: 0, 2: 2, 3: 2} {
		runConnected(t, MLX5(), func(r *rig) {
			r.b.receive(depth)
			r.BreakAfter(n)
			for range depth {
				r.a.post(r.a.send(1))
			}
			want := append(make([]verbs.Status, n-1), verbs.RetryExceeded, verbs.Flushed, verbs.Flushed, verbs.Flushed)
			r.a.polls(want[:depth]...)
			r.b.polls(append([]verbs.Status(nil), make([]verbs.Status, arrived)...)...)
			assert.Equal(r, depth, r.Requests())
		})
	}
}

func TestLinkTakesItsLatencyAndItsRate(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.SetLink(Link{Latency: 10 * time.Millisecond, BitsPerSecond: 8e6, RegisterBase: time.Second, RegisterPerByte: 2})
		r.b.receive(2)
		began := time.Now()
		r.a.post(r.a.send(1000), r.a.send(2000))
		var times []int64
		for _, e := range []*end{r.b, r.b, r.a, r.a} {
			require.Zero(r, e.wait().Status)
			times = append(times, time.Since(began).Microseconds())
		}
		assert.Equal(r, []int64{11_000, 13_000, 21_000, 23_000}, times)

		began = time.Now()
		r.a.register(0)
		assert.Equal(r, time.Second+2*bufferSize, time.Since(began))
	})
}

func TestJitterKeepsTheOrder(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.SetLink(Link{Jitter: time.Millisecond})
		began := time.Now()
		for range 20 {
			r.b.receive(depth)
			r.a.post(r.a.send(0), r.a.send(1), r.a.send(2), r.a.send(3))
			for size := range uint32(depth) {
				require.Equal(r, size, r.b.wait().Len)
				require.Zero(r, r.a.wait().Status)
			}
		}
		assert.Greater(r, time.Since(began), 10*time.Millisecond)
	})
}

func TestRemovalIsToldAsEachDeviceTellsIt(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		r.a.receive(1)
		r.a.Remove(r.a.name)
		r.a.expect(verbs.CMDeviceRemoval)
		if p.RemovalFlushes {
			r.a.polls(verbs.Flushed)
		} else {
			r.a.polls()
		}
		if p.RemovalIsFatal {
			r.a.event(verbs.EventDeviceFatal, 0)
		}
		_, err := r.a.Open(r.a.name)
		assert.Equal(r, syscall.ENODEV, err)

		r.a.Restore(r.a.name)
		r.own(r.a.Open(r.a.name))
		_, err = r.a.dev.Attr()
		assert.Equal(r, syscall.EIO, err, "the old context stays dead")
	})
}

func TestFailCallFailsOneCallByNumber(t *testing.T) {
	runConnected(t, QedrRoCE(), func(r *rig) {
		r.b.receive(2)
		before := r.a.Calls()
		r.a.FailCall(2)
		r.a.polls() // An empty poll does not count, or numbers would depend on timing.
		r.a.register(0)
		assert.Empty(r, r.a.Failed())
		assert.Equal(r, syscall.ENOMEM, r.a.try(r.a.send(1), r.a.send(1)))
		assert.Equal(r, "Post", r.a.Failed())
		assert.Equal(r, before+2, r.a.Calls())
		r.b.polls(verbs.Success) // The first half was live.

		r.a.FailCall(1)
		_, err := r.a.cq.Poll(make([]verbs.Completion, 1))
		assert.Equal(r, syscall.EIO, err)
		r.a.polls(verbs.Success)
	})
}

func TestFailFailsCallsByName(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		r.a.Fail("Attr", syscall.EPERM, 2)
		r.b.Fail("Attr", nil, -1)
		for _, want := range []error{syscall.EPERM, syscall.EPERM, nil} {
			_, err := r.a.dev.Attr()
			assert.Equal(r, want, err)
			_, err = r.b.dev.Attr()
			assert.Equal(r, syscall.EIO, err)
		}
		assert.Equal(r, 3, r.a.Count("Attr"))

		r.b.Fail("Modify RTR", nil, -1)
		r.request(r.a, r.b)
		attr, mask := r.b.attr(verbs.StateRTR)
		assert.Equal(r, syscall.EINVAL, r.b.qp.Modify(&attr, mask))
		assert.Equal(r, 2, r.b.Count("Modify"))
		assert.Panics(r, func() { r.a.Fail("Modfy", nil, 1) })
	})
}

func TestStrayWriteOutlivesItsSenderButNotItsTarget(t *testing.T) {
	for _, stopped := range []bool{false, true} {
		runConnected(t, MLX5(), func(r *rig) {
			to, stray := r.b.register(writable), r.HoldNextWrite()
			assert.False(r, stray.Arrive())
			r.a.buf.bytes[0] = 1
			r.a.post(r.a.write(to.addr, to.RKey(), 1))
			r.a.stop()
			require.Zero(r, to.bytes[0])
			if stopped {
				r.b.stop()
			}
			require.True(r, stray.Arrive())
			assert.Equal(r, stopped, to.bytes[0] == 0)
		})
	}
}
