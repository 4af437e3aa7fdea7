package failover

import (
	"errors"
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

var everyRailStep = flag.Bool("every-rail-step", false, "break a rail in every way at each step, rather than in one way after another")

// onTwoRails gives each host two such devices, and requires that no payload crosses TCP.
func onTwoRails(profile simdev.Profile) setting {
	return func(t *testing.T, clock *rig.Clock, cfg conn.Config, test func(*rig.Bubble)) {
		cfg.Mode = conn.RequireRDMA
		clock.OnRails(t, rig.Devices(profile, profile), cfg, func(b *rig.Bubble) {
			test(b)
			requireNoTCP(b)
		})
	}
}

func requireNoTCP(b *rig.Bubble) {
	require.Zero(b, b.Client.Stats().Total.TCP)
	require.Zero(b, b.Server.Stats().Total.TCP)
}

// railInUse returns the rail of the server's only connection.
func railInUse(b *rig.Bubble) rig.Rail {
	conns := b.Server.Conns()
	require.Len(b, conns, 1)
	return b.Rail(slices.Index(b.Server.Sim.DeviceNames(), conns[0].Info.Device))
}

// A railHarm is a way for a rail to fail.
type railHarm struct {
	name      string
	harm      func(rig.Rail)
	hasSocket bool // The socket runs over that rail.
}

var railHarms = []railHarm{
	{"cut", rig.Rail.Cut, false}, {"cut under the socket", rig.Rail.Cut, true},
	{"muted", rig.Rail.Mute, false}, {"muted under the socket", rig.Rail.Mute, true},
	{"removed", rig.Rail.Remove, false}, {"down under the socket", rig.Rail.Down, true},
}

func (h railHarm) inflict(b *rig.Bubble, rail rig.Rail) {
	h.harm(rail)
	b.Client.CutSockets(h.hasSocket)
}

// atInstantOnRail has the harms take turns.
func atInstantOnRail(harms ...railHarm) breakage {
	return func(b *rig.Bubble, step int) func() bool {
		rail := railInUse(b)
		return atInstant(func(b *rig.Bubble) { harms[step%len(harms)].inflict(b, rail) })(b, step)
	}
}

func withoutSocket(arrange breakage) breakage {
	return func(b *rig.Bubble, step int) func() bool {
		b.Client.CutSockets(true)
		return arrange(b, step)
	}
}

func railBreakages() []namedBreakage {
	list := []namedBreakage{
		{"request delivered", onTwoRails(simdev.MLX5()), atRequest(true)},
		{"request lost on iWARP, with no socket", onTwoRails(simdev.CXGB4()), withoutSocket(atRequest(false))},
	}
	if !*everyRailStep {
		return append(list, namedBreakage{"each harm in turn", onTwoRails(simdev.MLX5()), atInstantOnRail(railHarms...)})
	}
	for _, h := range railHarms {
		for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
			list = append(list, namedBreakage{h.name + " on " + profile.Name, onTwoRails(profile), atInstantOnRail(h)})
		}
	}
	return list
}

func TestBreakAtEveryStepOfARail(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *rig.Clock, []namedBreakage){
		"streams": breakStreams, "messages": breakMessages, "windows": breakWindows, "batches": breakBatchesOnRails,
	} {
		t.Run(name, func(t *testing.T) { test(t, rig.VirtualTime, railBreakages()) })
	}
}

func breakBatchesOnRails(t *testing.T, clock *rig.Clock, breakages []namedBreakage) {
	breakMessagesAtEveryStep(t, clock, breakages, func(r *rig.MessageRig, a, b *conn.MessageConn) func() {
		const pieces, size = 6, 2 * KiB
		_, h := r.Expose(b, pieces*size, conn.MayGet|conn.MayPut)
		source, back := r.Kept(r.Client, 1, pieces*size), r.Kept(r.Client, 0, pieces*size)
		var segments []conn.Segment
		for i := range pieces {
			segments = append(segments, conn.Segment{Local: i * size, Remote: (pieces - 1 - i) * size, Size: size})
		}
		return func() {
			require.NoError(r, errors.Join(a.PutBatch(r.Ctx, h, source, segments), a.GetBatch(r.Ctx, h, back, segments)))
			require.NoError(r, rig.CheckBytes(back.Bytes(), 1, pieces*size))
		}
	})
}

// The first rail holds a WRITE up for so long that the connection has moved, finished the
// transfer, and put the memory to another use.
func TestWriteDelayedOnADeadRailNeverLands(t *testing.T) {
	const n = 100 * KiB
	transfers := map[string]func(r *rig.MessageRig, a, b *conn.MessageConn, source, sink conn.Buffer, h conn.Handle) error{
		"batch": func(r *rig.MessageRig, a, _ *conn.MessageConn, source, _ conn.Buffer, h conn.Handle) error {
			return a.PutBatch(r.Ctx, h, source, []conn.Segment{{Size: n}})
		},
		"body": func(r *rig.MessageRig, a, b *conn.MessageConn, source, sink conn.Buffer, _ conn.Handle) error {
			return r.Transfer(a, b, source, sink)
		},
	}
	for name, transfer := range transfers {
		for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QIB()} {
			t.Run(name+"/"+profile.Name, func(t *testing.T) {
				onTwoRails(profile)(t, rig.VirtualTime, conn.Config{}, func(b *rig.Bubble) {
					r := b.Messages()
					client, server := r.Pair()
					sink, h := r.Expose(server, n, conn.MayPut)
					source, rail := r.Kept(r.Client, 1, n), railInUse(b)
					require.NoError(b, transfer(r, client, server, source, sink, h))
					clear(sink.Bytes())

					late := b.Fabric.HoldNextWrite()
					require.NoError(b, transfer(r, client, server, source, sink, h))
					require.NoError(b, rig.CheckBytes(sink.Bytes(), 1, n))
					require.NotEqual(b, rail.Server, server.Info().Device)

					clear(sink.Bytes())
					require.True(b, late.Arrive())
					assert.Equal(b, make([]byte, n), sink.Bytes())
				})
			})
		}
	}
}
