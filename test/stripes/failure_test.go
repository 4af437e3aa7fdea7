package stripes

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

var everyStep = flag.Bool("every-step", false, "break each rail in every way at each step, and try every combination, rather than some by turns")

// flowsWithin is the longest that a rail's failure may hold data up.
const flowsWithin = 3 * time.Second

type harm struct {
	name    string
	inflict func(rig.Rail)
}

var harms = []harm{{"cut", rig.Rail.Cut}, {"muted", rig.Rail.Mute}, {"removed", rig.Rail.Remove}, {"down", rig.Rail.Down}}

// A breakage arranges a fault at a given step. It returns a function that says, after the
// exchange, whether that had as many steps.
type breakage func(p *pair, step int) (reached func() bool)

func atRequest(p *pair, step int) func() bool {
	last := p.Fabric.Requests() + (step+1)/2
	p.Fabric.BreakRequest((step+1)/2, step%2 == 0)
	return func() bool { return p.Fabric.Requests() >= last }
}

func atCall(of func(*pair) *simdev.Host) breakage {
	return func(p *pair, step int) func() bool {
		of(p).FailCall(step)
		return func() bool { return of(p).Failed() != "" }
	}
}

// atInstant has a step at each hop, and one between hops.
func atInstant(strike func(p *pair, step int) func()) breakage {
	return func(p *pair, step int) func() bool {
		timer := time.AfterFunc(time.Duration(step-1)*hop/2, strike(p, step))
		return func() bool { return !timer.Stop() }
	}
}

func breakages(rails int) map[string]breakage {
	turn := 0
	all := map[string]breakage{
		"a request fails": atRequest,
		"each harm to each rail by turns": atInstant(func(p *pair, _ int) func() {
			rail, h := p.rail((turn+turn/len(harms))%rails), harms[turn%len(harms)]
			turn++
			return func() { h.inflict(rail) }
		}),
	}
	if !*everyStep {
		return all
	}
	all["the client's call fails"] = atCall(func(p *pair) *simdev.Host { return p.Client.Sim })
	all["the server's call fails"] = atCall(func(p *pair) *simdev.Host { return p.Server.Sim })
	for _, h := range harms {
		for i := range rails {
			all[fmt.Sprintf("rail %d %s", i, h.name)] = atInstant(func(p *pair, _ int) func() {
				rail := p.rail(i)
				return func() { h.inflict(rail) }
			})
		}
	}
	return all
}

// breakAtEveryStep plays an exchange once for each step of each breakage. prepare returns the
// exchange. Without the flag, it takes only one step in stride.
func breakAtEveryStep(t *testing.T, ports []simdev.Profile, stride int, prepare func(*pair) func() error) {
	if *everyStep {
		stride = 1
	}
	for name, arrange := range breakages(len(ports)) {
		t.Run(name, func(t *testing.T) {
			steps, further, first := 1-stride, 0, 0
			for reached := true; reached && !t.Failed(); {
				steps += stride
				between(t, ports, rig.Strict, rig.Strict, func(p *pair) {
					exchange := prepare(p)
					wasReached, began := arrange(p, steps), time.Now()
					require.NoError(p, exchange(), "at step %d", steps)
					reached = wasReached()
					assert.Less(p, time.Since(began), flowsWithin, "at step %d", steps)
					assert.Zero(p, p.Client.Stats().Total.TCP.Bytes+p.Server.Stats().Total.TCP.Bytes)
					if p.client.Stats().Failovers > 0 {
						first++
					} else if p.lostRails() > 0 {
						further++
					}
					require.Less(p, steps, 2000, "the exchange should have ended long ago")
				})
			}
			t.Logf("%d steps: the first rail failed in %d, and a further one in %d", steps, first, further)
			assert.Greater(t, first+further, steps/stride/8)
		})
	}
}

func (p *pair) lostRails() (n int64) {
	for _, device := range p.Client.Stats().Devices {
		n += device.Failovers
	}
	return n
}

func TestBreakAnyRailAtEveryStep(t *testing.T) {
	for stride, ports := range map[int][]simdev.Profile{5: times(4, simdev.MLX5()), 9: times(2, simdev.CXGB4())} {
		t.Run(ports[0].Name, func(t *testing.T) {
			breakAtEveryStep(t, ports, stride, func(p *pair) func() error {
				p.Widen(p.client, p.server, len(ports))
				p.pace()
				tr := p.newTraffic(len(ports) * 256 * KiB)
				tr.segments = rig.Scattered(len(ports), 256*KiB)
				p.warm(func() error { return rig.InTurn(tr.put, tr.send) })
				return func() error { return rig.InTurn(tr.put, tr.get, tr.send) }
			})
		})
	}
}

// Here the exchange includes the handshakes of the further rails, and the requests for aliases.
func TestBreakAtEveryStepOfWidening(t *testing.T) {
	breakAtEveryStep(t, times(2, simdev.MLX5()), 17, func(p *pair) func() error {
		source, sink := p.blank(p.Client, 512*KiB), p.blank(p.Server, 512*KiB)
		copy(source.Bytes(), noise())
		send := func(int) error {
			clear(sink.Bytes())
			return p.Transfer(p.client, p.server, source, sink)
		}
		require.NoError(p, send(0)) // The next is enough to ask for rails.
		p.Fabric.SetLink(simdev.Link{Latency: hop})
		return func() error { return rig.InParallel(12, 1, send) }
	})
}

func TestAFurtherRailIsLostAndTakenBack(t *testing.T) {
	for i, h := range harms {
		cfg := []conn.Config{{}, rig.Strict}[i%2]
		t.Run(fmt.Sprint(h.name, "/", cfg.Mode), func(t *testing.T) {
			between(t, times(2, simdev.MLX5()), cfg, cfg, func(p *pair) {
				tr, further := p.newTraffic(MiB), p.rail(1)
				p.pace()
				for round := range int64(2) {
					p.Widen(p.client, p.server, 2)
					p.warm(tr.all)
					assert.Greater(p, p.during(tr.all)[1], int64(MiB))

					h.inflict(further)
					began := time.Now()
					require.NoError(p, errors.Join(p.client.Put(p.Ctx, tr.handle, 0, []byte{1}), p.client.Flush(p.Ctx), tr.all()))
					assert.Less(p, time.Since(began), 1500*time.Millisecond)
					for _, end := range []*rig.Party{p.Client, p.Server} {
						assert.Equal(p, round+1, end.Stats().Devices[further.Client].Failovers)
					}
					assert.Len(p, p.client.Info().Rails, 1)
					require.NoError(p, keepUp(10*time.Second, tr.put))
					further.Repair()
				}
				assert.Zero(p, p.client.Stats().Failovers+p.client.Stats().TCP.Bytes)
				assert.EqualValues(p, 2, p.client.Stats().BytesCopied, "only the Puts are copied")
			})
		})
	}
}

func TestStripesComeBackAfterTheFirstRailFails(t *testing.T) {
	striped(t, times(3, simdev.MLX5()), func(p *pair) {
		tr, first := p.newTraffic(MiB), p.rail(0)
		first.Down()
		require.NoError(p, tr.all())
		p.Widen(p.client, p.server, 2)
		first.Repair()
		p.Widen(p.client, p.server, 3)
		p.pace()
		p.warm(tr.all)
		for _, sent := range p.during(tr.all) {
			assert.Greater(p, sent, int64(512*KiB))
		}
		assert.EqualValues(p, 1, p.client.Stats().Failovers)
	})
}

// Each rail fails in each part, in the middle of a batch, and by turns takes the socket with it.
func TestRailsFailInTurnUnderTheSocket(t *testing.T) {
	for _, h := range harms {
		t.Run(h.name, func(t *testing.T) {
			striped(t, times(2, simdev.MLX5()), func(p *pair) {
				tr := p.newTraffic(512 * KiB)
				for step, part := range []int{furtherRail, firstRail, furtherRail, firstRail} {
					p.pace()
					p.warm(tr.put)
					victim, failovers := p.rail(part), p.client.Stats().Failovers
					time.AfterFunc(hop, func() {
						h.inflict(victim)
						p.bubble.Client.CutSockets(victim.Client == p.bubble.Rail(0).Client)
					})
					began := time.Now()
					require.NoError(p, tr.all(), "at step %d", step)
					assert.Less(p, time.Since(began), flowsWithin, "at step %d", step)
					assert.Equal(p, part == firstRail, p.client.Stats().Failovers > failovers, "at step %d", step)
					victim.Repair()
					p.bubble.Client.CutSockets(false)
					p.Widen(p.client, p.server, 2)
				}
			})
		})
	}
}

func TestWithEveryRailCutAutoGoesOnOverTCP(t *testing.T) {
	between(t, times(2, simdev.MLX5()), conn.Config{}, conn.Config{}, func(p *pair) {
		p.Widen(p.client, p.server, 2)
		p.pace()
		tr := p.newTraffic(MiB)
		p.warm(tr.all)
		time.AfterFunc(2*hop, p.Fabric.Cut)
		require.NoError(p, rig.InTurn(tr.send, tr.all))
		assert.Empty(p, p.client.Info().Rails)
	})
}

// A rail holds a WRITE up for so long that the transfer has been finished on another, and
// the memory put to another use.
func TestAWriteDelayedOnADeadRailNeverLands(t *testing.T) {
	for i, move := range []func(*traffic) error{(*traffic).put, (*traffic).send} {
		onEachKindByTurns(t, 2, func(t *testing.T, port simdev.Profile, variant int) {
			slow := (i + variant) % 2
			striped(t, times(2, port), func(p *pair) {
				p.pace()
				tr := p.newTraffic(512 * KiB)
				p.warm(func() error { return move(tr) })
				p.rail(slow).Delay(10*hop, 100) // So the first WRITE to arrive is on the other.
				late := p.Fabric.HoldNextWrite()
				require.NoError(p, move(tr))
				require.EqualValues(p, slow, p.client.Stats().Failovers)

				clear(tr.remote.Bytes())
				require.True(p, late.Arrive())
				assert.Equal(p, 512*KiB, bytes.Count(tr.remote.Bytes(), []byte{0}))
			})
		})
	}
}

// Only the peer's library can stop its end of a rail, so nothing is repeated before it has.
func TestNothingIsRepeatedUntilThePeerHasStopped(t *testing.T) {
	striped(t, times(2, simdev.MLX5()), func(p *pair) {
		p.pace()
		tr := p.newTraffic(512 * KiB)
		p.warm(tr.put)
		p.bubble.Server.Pause(true)
		require.NoError(p, tr.put()) // The devices need no help.

		p.rail(1).Mute()
		sent, put := p.rail(0).Sent(), rig.Start(tr.put)
		time.Sleep(5 * time.Second)
		assert.InDelta(p, 256*KiB, p.rail(0).Sent()-sent, KiB)
		p.bubble.Server.Pause(false)
		require.NoError(p, put())
		assert.Zero(p, p.client.Stats().Failovers)
	})
}

func TestAPausedPeerOnIWARPLosesNothing(t *testing.T) {
	striped(t, times(2, simdev.CXGB4()), func(p *pair) {
		p.pace()
		tr := p.newTraffic(MiB)
		p.warm(tr.put)
		p.bubble.Server.Pause(true)
		time.AfterFunc(time.Minute, func() { p.bubble.Server.Pause(false) })
		require.NoError(p, tr.put())
		p.Widen(p.client, p.server, 2)
		assert.Zero(p, p.client.Stats().Failovers)
	})
}

func TestCloseDeliversStripedBodies(t *testing.T) {
	for _, cfg := range []conn.Config{{}, rig.Strict} {
		for _, cut := range []bool{false, true} {
			between(t, times(2, simdev.MLX5()), cfg, cfg, func(p *pair) {
				p.Widen(p.client, p.server, 2)
				p.pace()
				source, sink := p.Kept(p.Client, 1, 2*MiB), p.Kept(p.Server, 0, 2*MiB)
				p.warm(func() error { return p.Transfer(p.client, p.server, source, sink) })
				clear(sink.Bytes())
				if cut {
					p.rail(1).Mute()
				}
				closed := rig.Start(func() error { return errors.Join(p.client.SendBuffer(p.Ctx, nil, rig.Whole(source)), p.client.Close()) })
				body, err := p.server.ReceiveBuffer(p.Ctx, func([]byte, int) conn.Buffer { return rig.Whole(sink) })
				require.NoError(p, errors.Join(err, rig.CheckBytes(body.Bytes(), 1, 2*MiB), body.Release()))
				if err := closed(); cut && cfg.Mode == conn.RequireRDMA {
					assert.ErrorIs(p, err, os.ErrDeadlineExceeded) // Delivery has gone on without it.
				} else {
					assert.NoError(p, err)
				}
				_, err = p.server.Receive(p.Ctx)
				assert.ErrorIs(p, err, io.EOF)
				if !cut {
					assert.Zero(p, p.lostRails())
				}
			})
		}
	}
}
