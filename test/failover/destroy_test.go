package failover

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// A transfer of flightSize takes a second on slowLink, so a test can act in the middle.
const flightSize = MiB

var slowLink = simdev.Link{Latency: 10 * time.Microsecond, BitsPerSecond: 8 * flightSize}

// A flight is a transfer by the client's device, to or from a buffer of the client's.
type flight struct {
	*rig.MessageRig
	bubble         *rig.Bubble
	client, server *conn.MessageConn
	socket         *recordedSocket // This is the client's.
	local, remote  conn.Buffer
	handle         conn.Handle // It names remote.
	other          conn.Handle // It names a window that the transfer leaves alone.

	// finish waits for the call that reports the transfer's end.
	finish   func() error
	finished atomic.Bool
}

// flightKinds start a transfer, and return a call that waits for its end. The source
// holds the stream of seed 1.
var flightKinds = map[string]func(*flight) (await func() error){
	"PutBuffer": func(f *flight) func() error {
		copy(f.local.Bytes(), testbed.Bytes(1, flightSize))
		require.NoError(f, f.client.PutBuffer(f.Ctx, f.handle, 0, rig.Whole(f.local)))
		return func() error { return f.client.Flush(f.Ctx) }
	},
	"GetBuffer": func(f *flight) func() error {
		copy(f.remote.Bytes(), testbed.Bytes(1, flightSize))
		require.NoError(f, f.client.GetBuffer(f.Ctx, f.handle, 0, rig.Whole(f.local)))
		return func() error { return f.client.Flush(f.Ctx) }
	},
	"SendBuffer": func(f *flight) func() error {
		copy(f.local.Bytes(), testbed.Bytes(1, flightSize))
		received := rig.Start(func() error {
			body, err := f.server.ReceiveBuffer(f.Ctx, func([]byte, int) conn.Buffer { return rig.Whole(f.remote) })
			if err != nil {
				return err
			}
			return body.Release()
		})
		require.NoError(f, f.client.SendBuffer(f.Ctx, nil, rig.Whole(f.local)))
		return received
	},
}

// A flightPlan is a kind of transfer on a kind of device.
type flightPlan struct {
	profile simdev.Profile
	kind    string
}

// inPlace lists the transfers in which the device itself uses the client's buffer.
var inPlace = []flightPlan{
	{simdev.MLX5(), "PutBuffer"}, {simdev.MLX5(), "GetBuffer"}, {simdev.MLX5(), "SendBuffer"},
	{simdev.QIB(), "PutBuffer"}, {simdev.QIB(), "GetBuffer"}, {simdev.QIB(), "SendBuffer"},
	{simdev.CXGB4(), "PutBuffer"}, {simdev.CXGB4(), "SendBuffer"},
}

// On iWARP a READ lands in the link's bounce ring, and the library copies from there.
var bounced = []flightPlan{{simdev.CXGB4(), "GetBuffer"}}

// inFlight runs test for each plan, with the transfer under way.
func inFlight(t *testing.T, plans []flightPlan, test func(f *flight, kind string)) {
	for _, plan := range plans {
		t.Run(plan.profile.Name+"/"+plan.kind, func(t *testing.T) {
			rig.InBubble(t, plan.profile, conn.Config{}, func(b *rig.Bubble) {
				f := newFlight(b)
				await := flightKinds[plan.kind](f)
				f.finish = rig.Start(func() error {
					defer f.finished.Store(true)
					return await()
				})
				time.Sleep(100 * time.Millisecond)
				stats := f.client.Stats()
				require.Positive(b, stats.OneSided.Bytes+stats.Direct.Bytes, "the device has the transfer")
				require.False(b, f.finished.Load())
				test(f, plan.kind)
			})
		})
	}
}

func newFlight(b *rig.Bubble) *flight {
	own, accepted := b.SocketsFrom(b.Client)
	f := &flight{MessageRig: b.Messages(), bubble: b, socket: &recordedSocket{Conn: own}}
	var err error
	f.client, f.server, err = f.PairOver(f.socket, accepted)
	require.NoError(b, err)
	f.socket.recording.Store(true)
	f.local = f.Kept(f.Client, 2, flightSize)
	f.remote, f.handle = f.Expose(f.server, flightSize, rig.MayAll)
	_, f.other = f.Open(f.server, f.Kept(f.Server, 3, KiB), conn.MayGet)
	time.Sleep(time.Second)
	b.Fabric.SetLink(slowLink)
	return f
}

// holdDestroy causes the link's end, and returns long after the client has set about
// destroying its queue pair. That stays as it is until destroy is called.
func (f *flight) holdDestroy(cause func(*flight)) (destroy func()) {
	reached, proceed := make(chan struct{}), make(chan struct{})
	destroy = sync.OnceFunc(func() { close(proceed) })
	f.Cleanup(destroy)
	f.Client.Sim.BeforeDestroy(func() {
		f.Client.Sim.BeforeDestroy(nil) // An attempt to return to RDMA may make other queue pairs.
		close(reached)
		<-proceed
	})
	cause(f)
	rig.Within(f, reached)
	time.Sleep(5 * time.Second)
	require.Positive(f, f.Client.Sim.Live().QPs)
	return destroy
}

// refuseToStop makes the client's device fail every move to the error state.
func (f *flight) refuseToStop() { f.Client.Sim.Fail("Modify ERR", syscall.EIO, -1) }

func mutePath(f *flight) { f.Fabric.Mute() }

// linkEndings all leave the transfer unfinished.
var linkEndings = map[string]func(*flight){
	"cut":            func(f *flight) { f.Fabric.Cut() },
	"silent":         mutePath,
	"device removed": func(f *flight) { rig.RemoveClientDevice(f.bubble) },
	"peer killed":    func(f *flight) { mutePath(f); f.bubble.Server.Kill() },
	"closed":         func(f *flight) { mutePath(f); _ = f.client.Close() }, // It reports what was in flight.
}

func TestBufferInFlightOutlivesItsQueuePair(t *testing.T) {
	for name, ending := range linkEndings {
		for device, arrange := range map[string]func(*flight){"stops": func(*flight) {}, "does not stop": (*flight).refuseToStop} {
			t.Run(name+"/"+device, func(t *testing.T) {
				inFlight(t, inPlace, func(f *flight, _ string) {
					arrange(f)
					destroy := f.holdDestroy(ending)
					require.ErrorIs(f, f.local.Wait(f.Briefly()), context.DeadlineExceeded, "the buffer was given back")
					destroy()
					require.NoError(f, f.local.Wait(f.Ctx))
					_ = f.finish() // The outcome depends on the ending.
				})
			})
		}
	}
}

// A Switch lets the peer reuse its memory, and a call that returns lets its caller.
func TestFailoverWaitsForAQueuePairThatDoesNotStop(t *testing.T) {
	inFlight(t, slices.Concat(inPlace, bounced), func(f *flight, kind string) {
		f.refuseToStop()
		var laterReturned atomic.Bool
		later := rig.Start(func() error {
			defer laterReturned.Store(true)
			got := make([]byte, KiB)
			return errors.Join(f.client.Get(f.Ctx, f.other, 0, got), rig.CheckBytes(got, 3, KiB))
		})
		destroy := f.holdDestroy(mutePath)
		assert.Positive(f, f.Client.Sim.Count("Modify ERR"))
		assert.NotContains(f, f.socket.types(f), wire.Switch)
		assert.False(f, f.finished.Load(), "the transfer's caller was released")
		assert.False(f, laterReturned.Load(), "a caller behind it was released")

		destroy()
		err := f.finish()
		require.NoError(f, later())
		if kind == "PutBuffer" {
			// A write that may have landed is reported, and is its caller's to repeat.
			require.ErrorIs(f, err, conn.ErrUnknownOutcome)
			err = errors.Join(f.client.PutBuffer(f.Ctx, f.handle, 0, rig.Whole(f.local)), f.client.Flush(f.Ctx))
		}
		require.NoError(f, err)
		require.NoError(f, f.local.Wait(f.Ctx))
		require.NoError(f, errors.Join(rig.CheckBytes(f.local.Bytes(), 1, flightSize), rig.CheckBytes(f.remote.Bytes(), 1, flightSize)))
		assert.Contains(f, f.socket.types(f), wire.Switch)
		for _, c := range []*conn.MessageConn{f.client, f.server} {
			assert.False(f, c.Info().RDMA)
			assert.EqualValues(f, 1, c.Stats().Failovers)
		}
	})
}

// A recordedSocket keeps what is written to it after the handshake.
type recordedSocket struct {
	net.Conn
	recording atomic.Bool
	written   rig.LockedBuffer
}

func (s *recordedSocket) Write(p []byte) (int, error) {
	if s.recording.Load() {
		_, _ = s.written.Write(p) // It never fails.
	}
	return s.Conn.Write(p)
}

// types returns the types of the records so far.
func (s *recordedSocket) types(tb testing.TB) (types []wire.Type) {
	s.written.Mu.Lock()
	rest := slices.Clone(s.written.Text.Bytes())
	s.written.Mu.Unlock()
	for len(rest) >= wire.RecordSize {
		var r wire.Record
		require.NoError(tb, r.Parse((*[wire.RecordSize]byte)(rest)))
		types = append(types, r.Type)
		rest = rest[min(len(rest), wire.RecordSize+int(r.Length)):]
	}
	return types
}
