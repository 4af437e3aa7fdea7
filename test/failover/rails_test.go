package failover

import (
	"errors"
	"io"
	"net"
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

// handOverWithin is the longest that data may pause for, with the default Config.
const handOverWithin = 3 * time.Second

var twoRails = rig.Devices(simdev.MLX5(), simdev.MLX5())

func inEachMode(t *testing.T, test func(*testing.T, conn.Config)) {
	for name, cfg := range map[string]conn.Config{"Auto": {}, "RequireRDMA": rig.Strict} {
		t.Run(name, func(t *testing.T) { test(t, cfg) })
	}
}

// timed requires that f succeeds, and returns how long it took.
func timed(b *rig.Bubble, f func() error) time.Duration {
	b.Helper()
	began := time.Now()
	require.NoError(b, f())
	return time.Since(began)
}

func readError(c net.Conn) error {
	_, err := io.Copy(io.Discard, c)
	return err
}

func TestRailsHandOverInTime(t *testing.T) {
	directions := map[string]func(client, server net.Conn) error{
		"both ways":     func(client, server net.Conn) error { return rig.Exchange(client, server, 300*KiB, 100*KiB) },
		"dialler only":  func(client, server net.Conn) error { return rig.OneWay(client, server, 64) },
		"listener only": func(client, server net.Conn) error { return rig.OneWay(server, client, 64) },
	}
	inEachMode(t, func(t *testing.T, cfg conn.Config) {
		for _, h := range railHarms {
			for direction, move := range directions {
				t.Run(h.name+"/"+direction, func(t *testing.T) {
					rig.OnRails(t, twoRails, cfg, func(b *rig.Bubble) {
						client, server := b.Connect(b.Client)
						time.Sleep(time.Minute)
						first := b.RailOf(client)
						h.inflict(b, b.Rail(first))
						took := timed(b, func() error { return move(client, server) })
						b.Log(took)
						assert.Less(b, took, handOverWithin)

						b.Await(true, 100*time.Millisecond, client, server)
						assert.Equal(b, 1-first, b.RailOf(client))
						assert.EqualValues(b, 1, rig.StatsOf(b, client).Failovers)
						if cfg.Mode == conn.RequireRDMA {
							requireNoTCP(b)
						}
					})
				})
			}
		}
	})
}

func TestRailsTakeTurnsAsTheyAreRepaired(t *testing.T) {
	for _, h := range railHarms {
		t.Run(h.name, func(t *testing.T) {
			rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
				client, server := b.Connect(b.Client)
				for range 4 {
					rail := b.RailOf(client)
					h.inflict(b, b.Rail(rail))
					assert.Less(b, timed(b, func() error { return rig.Exchange(client, server, 64*KiB, KiB) }), handOverWithin)
					require.Equal(b, 1-rail, b.RailOf(server))
					b.Rail(rail).Repair()
					b.Client.CutSockets(false)
					time.Sleep(10 * time.Second)
				}
				assert.Equal(b, 1, b.Client.Sim.Live().QPs, "a tether has been kept")
				requireNoTCP(b)
			})
		})
	}
}

func TestRailsHandOverToOneThatWasOutAtTheDial(t *testing.T) {
	for _, harm := range []func(rig.Rail){rig.Rail.Down, rig.Rail.Remove} {
		for _, diallerSends := range []bool{false, true} {
			rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
				b.Connect(b.Client)
				harm(b.Rail(1))
				for range 3 { // What is known of the ports is refreshed on use.
					time.Sleep(time.Minute)
					b.Connect(b.Client)
				}
				to, from := b.Connect(b.Client)
				if diallerSends {
					to, from = from, to
				}
				b.Rail(1).Repair()
				time.Sleep(10 * time.Second)
				b.Rail(0).Cut()
				b.Client.CutSockets(true)
				assert.Less(b, timed(b, func() error { return rig.OneWay(from, to, 64) }), handOverWithin)
				assert.Equal(b, 1, b.RailOf(from))
			})
		}
	}
}

// No event tells of the second port, so what the hosts know at the dial is out of date.
func TestRailsHandOverToOneThatCameUpBeforeTheDial(t *testing.T) {
	for _, harm := range []func(rig.Rail){rig.Rail.Down, rig.Rail.Remove} {
		for _, diallerSends := range []bool{false, true} {
			rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
				time.Sleep(time.Minute)
				harm(b.Rail(1))
				b.Connect(b.Client)
				time.Sleep(time.Minute)
				b.Rail(1).Repair()
				to, from := b.Connect(b.Client)
				if diallerSends {
					to, from = from, to
				}
				first := b.RailOf(from)
				b.Rail(first).Cut()
				b.Client.CutSockets(true)
				assert.Less(b, timed(b, func() error { return rig.OneWay(from, to, 64) }), handOverWithin)
				assert.Equal(b, 1-first, b.RailOf(from))
			})
		}
	}
}

func TestRailsHandOverToTheLastOfFour(t *testing.T) {
	for _, socketToo := range []bool{false, true} {
		for sound := range 4 {
			rig.OnRails(t, append(twoRails, twoRails...), rig.Strict, func(b *rig.Bubble) {
				client, server := b.Connect(b.Client)
				for i := range 4 {
					if i != sound {
						b.Rail(i).Cut()
					}
				}
				b.Client.CutSockets(socketToo)
				b.Log(timed(b, func() error { return rig.Exchange(client, server, 64*KiB, KiB) }))
				assert.Equal(b, sound, b.RailOf(client))
			})
		}
	}
}

func TestRailsHandOverACrowd(t *testing.T) {
	rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
		var exchanges []func() error
		for range 100 {
			client, server := b.Connect(b.Client)
			exchanges = append(exchanges, func() error { return rig.Exchange(client, server, 64, 64) })
		}
		b.Fabric.SetLink(simdev.Link{Latency: hop, CreateQP: time.Millisecond})
		b.Rail(0).Cut()
		b.Client.CutSockets(true)
		assert.Less(b, timed(b, func() error { return rig.All(exchanges...) }), handOverWithin)
	})
}

func TestRailsAllCut(t *testing.T) {
	inEachMode(t, func(t *testing.T, cfg conn.Config) {
		rig.OnRails(t, twoRails, cfg, func(b *rig.Bubble) {
			client, server := b.Connect(b.Client)
			b.Fabric.Cut()
			began := time.Now()
			err := rig.Exchange(client, server, 300*KiB, 100*KiB)
			b.Log(time.Since(began))
			if cfg.Mode == conn.RequireRDMA {
				assert.ErrorContains(b, err, "no other rail")
				for _, end := range []net.Conn{client, server} {
					// One end may give up first, and the other then learns of it by the socket.
					assert.ErrorContains(b, readError(end), "no other rail")
					assert.Equal(b, conn.ReasonPath, rig.ReasonOf(b, readError(end)).Reason)
					assert.False(b, rig.InfoOf(b, end).RDMA)
				}
				requireNoTCP(b)
				return
			}
			require.NoError(b, err)
			assert.Equal(b, conn.ReasonPath, rig.FallbackOf(b, client).Reason)
			b.Rail(1).Cut()
			b.Fabric.Repair()
			b.Await(true, time.Minute, client, server)
			assert.Equal(b, 0, b.RailOf(client))
		})
	})
}

// onTether returns a connection that has moved to another rail, and whose socket has timed out.
func onTether(b *rig.Bubble) (client, server net.Conn) {
	client, server = b.Connect(b.Client)
	b.Rail(b.RailOf(client)).Down()
	b.Client.CutSockets(true)
	require.NoError(b, rig.Exchange(client, server, 64, 64))
	b.Client.Sockets[0].TimeOut()
	b.Server.Sockets[0].TimeOut()
	time.Sleep(10 * time.Minute)
	require.NoError(b, rig.Exchange(client, server, 300*KiB, 100*KiB))
	rig.RequireRDMA(b, client, server)
	return client, server
}

func TestRailsOutliveTheSocket(t *testing.T) {
	inEachMode(t, func(t *testing.T, cfg conn.Config) {
		for name, test := range map[string]func(b *rig.Bubble, client, server net.Conn){
			"closing": func(b *rig.Bubble, client, server net.Conn) {
				require.NoError(b, testbed.Send(client, 1, 100*KiB, KiB))
				assert.Less(b, timed(b, client.Close), 100*time.Millisecond)
				require.NoError(b, errors.Join(testbed.Expect(server, 1, 100*KiB), readError(server)))
			},
			"a second handover": func(b *rig.Bubble, client, server net.Conn) {
				rail := b.RailOf(client)
				b.Rail(1 - rail).Repair()
				time.Sleep(10 * time.Second)
				b.Rail(rail).Cut()
				b.Log(timed(b, func() error { return rig.Exchange(client, server, 64, 64) }))
				assert.Equal(b, 1-rail, b.RailOf(client))
			},
			"a paused peer": func(b *rig.Bubble, client, server net.Conn) {
				b.Server.Pause(true)
				require.NoError(b, testbed.Send(client, 1, KiB, KiB))
				time.Sleep(10 * time.Minute)
				b.Server.Pause(false)
				require.NoError(b, errors.Join(testbed.Expect(server, 1, KiB), rig.Exchange(client, server, 64, 64)))
			},
			"no rail answers": func(b *rig.Bubble, client, server net.Conn) {
				time.Sleep(time.Minute) // With a frame in flight, a strict connection would blame its link.
				b.Fabric.Cut()
				began := time.Now()
				assert.ErrorIs(b, readError(client), syscall.ETIMEDOUT)
				assert.ErrorIs(b, readError(server), syscall.ETIMEDOUT)
				assert.Less(b, time.Since(began), 160*time.Second)
			},
		} {
			t.Run(name, func(t *testing.T) {
				rig.OnRails(t, twoRails, cfg, func(b *rig.Bubble) {
					client, server := onTether(b)
					test(b, client, server)
				})
			})
		}
	})
}

func TestRailsKeepAnIdleConnectionWhoseSocketTimesOut(t *testing.T) {
	rig.OnRails(t, twoRails, conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Client.CutSockets(true)
		b.Server.Sockets[0].TimeOut()
		time.Sleep(time.Second)
		b.Client.CutSockets(false) // The client now sees the end of its socket, which is not the peer's.
		time.Sleep(10 * time.Minute)
		require.NoError(b, rig.Exchange(client, server, 64, 64))
		assert.Zero(b, rig.StatsOf(b, client).Failovers)
		requireNoTCP(b)
	})
}

func TestRailsCarryAFinThatTheSocketCannot(t *testing.T) {
	inEachMode(t, func(t *testing.T, cfg conn.Config) {
		for _, linkToo := range []bool{false, true} {
			rig.OnRails(t, twoRails, cfg, func(b *rig.Bubble) {
				client, server := b.Connect(b.Client)
				if linkToo {
					b.Rail(b.RailOf(client)).Cut()
				}
				b.Client.CutSockets(true)
				require.NoError(b, testbed.Send(client, 1, KiB, KiB))
				closeErr := client.Close()
				b.Log(closeErr)
				assert.Less(b, timed(b, func() error { return errors.Join(testbed.Expect(server, 1, KiB), readError(server)) }), handOverWithin)
				assert.NoError(b, closeErr)
			})
		}
	})
}

func TestRailsDoNotOutliveASocketThatThePeerEnded(t *testing.T) {
	rig.OnRails(t, twoRails, conn.Config{}, func(b *rig.Bubble) {
		client, _ := b.Connect(b.Client)
		b.Server.Kill()
		began := time.Now()
		assert.ErrorIs(b, readError(client), syscall.ECONNRESET)
		assert.Zero(b, time.Since(began))
	})
}

func TestRailsNoticeAPeerThatDiedWhileTheSocketHadNoPath(t *testing.T) {
	rig.OnRails(t, twoRails, conn.Config{}, func(b *rig.Bubble) {
		client, _ := b.Connect(b.Client)
		b.Client.CutSockets(true)
		b.Server.Kill()
		began := time.Now()
		assert.ErrorIs(b, readError(client), syscall.ECONNRESET)
		assert.Less(b, time.Since(began), 10*time.Second)
	})
}

func TestRailsWaitForAPausedPeer(t *testing.T) {
	rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Server.Pause(true)
		require.NoError(b, testbed.Send(client, 1, 100*KiB, KiB))
		time.Sleep(10 * time.Minute)
		assert.Equal(b, 1, b.Client.Sim.Live().QPs)
		b.Server.Pause(false)
		require.NoError(b, testbed.Expect(server, 1, 100*KiB))
		assert.Zero(b, rig.StatsOf(b, client).Failovers)
	})
}

func TestRailsAreNotHandedOverWithoutTheFeature(t *testing.T) {
	rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
		b.Server.Lack(wire.Tethers)
		client, server := b.Connect(b.Client)
		assert.Zero(b, b.Client.Sim.Count("Listen"))
		b.Rail(b.RailOf(client)).Cut()
		assert.Equal(b, conn.ReasonPath, rig.ReasonOf(b, rig.Exchange(client, server, 64, 64)).Reason)
	})
}

func TestOnePortPreparesNoHandover(t *testing.T) {
	for _, ports := range [][2]int{{1, 1}, {1, 2}, {2, 1}} {
		rig.VirtualTime.Run(t, func(t *testing.T) {
			b := rig.VirtualTime.NewBubbleOn(t, rig.NewFabric(t), rig.Apart(twoRails[:ports[0]]...), rig.Apart(twoRails[:ports[1]]...), conn.Config{}, conn.Config{})
			b.Connect(b.Client)
			assert.Zero(b, b.Client.Sim.Count("Listen"), "ports %v", ports)
		})
	}
}
