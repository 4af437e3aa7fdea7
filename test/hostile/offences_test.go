package hostile

import (
	"context"
	"io"
	"math"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A testServer has one healthy connection, which rogues must not harm.
type testServer struct {
	*testing.T
	server    *conn.Transport
	listener  net.Listener
	dial      func() net.Conn // a bare socket
	connect   func() (client, server net.Conn)
	rogueHost *rdma.Host
	device    string
	windows   bool // the device binds a key to a queue pair

	// The healthy connection rests while somebody else has put a token here.
	healthyTurn chan struct{}
}

func simulatedServer(b *rig.Bubble) *testServer {
	return &testServer{
		T: b.T, server: b.Server.Transport, listener: b.Listener, windows: b.Profile.Windows,
		rogueHost: rdma.NewHost(b.Fabric.NewHost(b.Profile)),
		connect:   func() (_, _ net.Conn) { return b.Connect(b.Client) },
		dial: func() net.Conn {
			own, _ := b.Sockets.Dial(0)
			return own
		},
	}
}

func deviceServer(t *testing.T, device string, cfg conn.Config) *testServer {
	r := rig.OnDevice(t, device, cfg)
	address := r.Address()
	return &testServer{
		T: t, server: r.Server.Transport, listener: r.Listener, device: device, windows: strings.HasPrefix(device, "rxe"),
		rogueHost: rdma.System().WithBudget(16 * MiB), connect: r.Pair,
		dial: func() net.Conn {
			socket, err := net.Dial("tcp", address)
			require.NoError(t, err)
			return socket
		},
	}
}

func (s *testServer) greet() *rogue { return newRogue(s.T, s.rogueHost, s.device, s.dial()) }

// admit returns a rogue that has behaved so far, and the server's end of it.
func (s *testServer) admit() (*rogue, net.Conn) { return s.accept(s.greet()) }

func (s *testServer) accept(r *rogue) (*rogue, net.Conn) {
	r.join()
	victim, err := s.listener.Accept()
	require.NoError(s, err)
	s.Cleanup(func() { victim.Close() })
	rig.RequireRDMA(s, victim)
	require.NoError(s, victim.SetDeadline(time.Now().Add(testbed.Patience)))
	return r, victim
}

// besideHealthyTraffic runs attacks while the healthy connection is busy.
func (s *testServer) besideHealthyTraffic(attacks func()) {
	client, server := s.connect()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	s.healthyTurn = make(chan struct{}, 1)
	busy := rig.Start(func() error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(300 * time.Millisecond):
				s.healthyTurn <- struct{}{}
				err := rig.Exchange(client, server, 1000, 500)
				<-s.healthyTurn
				if err != nil {
					return err
				}
			}
		}
	})
	attacks()
	stop()
	require.NoError(s, busy())
	require.NoError(s, rig.Exchange(client, server, 64*KiB, 64*KiB))
	for _, c := range []net.Conn{client, server} {
		rig.RequireRDMA(s, c)
		assert.Zero(s, rig.StatsOf(s, c).Failovers)
		assert.EqualValues(s, 64*KiB, rig.StatsOf(s, c).Rendezvous.Bytes)
	}
}

// drain reads what the victim has left, which must be the rogue's stream and fit
// in one window. It returns the error that follows.
func (s *testServer) drain(victim net.Conn) error {
	// Reading any sooner would open the window.
	testbed.Eventually(s, "the connection has ended", func() bool {
		_, err := victim.Write(nil)
		return err != nil
	})
	n, err := io.Copy(testbed.NewStream(rogueSeed), victim)
	assert.LessOrEqual(s, n, int64(256*KiB))
	require.Error(s, err, "a clean end")
	return err
}

// An offence ends its connection with a protocol error that has the given text.
// Whatever a rogue does from the offence on may fail.
type offence struct {
	name, text string
	commit     func(r *rogue, victim net.Conn)
}

func frameOffence(name, text string, op wire.Op, body []byte, lie ...func(*wire.Header)) offence {
	return offence{name, text, func(r *rogue, _ net.Conn) { _ = r.send(op, body, lie...) }}
}

func recordOffence(name, text string, records ...wire.Record) offence {
	return offence{name, text, func(r *rogue, _ net.Conn) {
		for _, record := range records {
			_ = r.record(record, make([]byte, min(record.Length, 4)))
		}
	}}
}

// majorOffences also run with -short on real devices.
var majorOffences = []offence{
	{"past its credits", "without a credit", func(r *rogue, _ net.Conn) {
		// Once the server has spent its own credits it can give no more.
		r.withholdsCredits = true
		var last wire.Header
		for r.received < rogueSlots || r.credits.Room() > 0 {
			require.NoError(r, r.until(func() bool { return r.received == rogueSlots || r.credits.Room() > 0 }))
			if r.credits.Room() > 0 {
				last, _ = r.header(wire.OpData)
				last.Flags |= wire.AckNow
				require.NoError(r, r.sendRaw(last, r.next(1)))
			}
		}
		last.Offset++
		_ = r.sendRaw(last, r.next(1))
	}},
	{"past its window", "in the window", func(r *rogue, _ net.Conn) {
		for r.stream.Offset <= int64(r.limit) && r.sendData(rdma.SlotSize, wire.MoreWaiting) == nil {
		}
	}},
	{"a huge transfer", "in the target", func(r *rogue, _ net.Conn) {
		assert.LessOrEqual(r, r.borrow(math.MaxUint64).Size, uint32(MiB))
		_ = r.send(wire.OpWritten, wire.AppendCount(nil, 1<<63))
	}},
	{"an offset at failover that was never sent", "restart at offset 101", func(r *rogue, victim net.Conn) {
		require.NoError(r, testbed.Send(victim, 1, 100, 100))
		_ = r.record(wire.Record{Type: wire.Switch, Epoch: 1, Offset: 101}, nil)
	}},
	{"an offset at failover behind its acknowledgement", "restart at offset 99", func(r *rogue, victim net.Conn) {
		require.NoError(r, testbed.Send(victim, 1, 100, 100))
		_ = r.record(wire.Record{Type: wire.Switch, Epoch: 1, Offset: 99, Ack: 100}, nil)
	}},
}

var minorOffences = []offence{
	{"past its window by rendezvous", "in the window", func(r *rogue, _ net.Conn) {
		r.borrow(MiB)
		_ = r.send(wire.OpWritten, wire.AppendCount(nil, 256*KiB+1))
	}},
	{"past its window over TCP", "in the window", func(r *rogue, _ net.Conn) {
		r.failOver()
		for err := error(nil); err == nil && r.stream.Offset < 64*MiB; {
			record := wire.Record{Type: wire.Data, Offset: uint64(r.stream.Offset)}
			err = r.record(record, r.next(wire.MaxBody))
		}
	}},
	{"a second target", "while another stands", func(r *rogue, _ net.Conn) {
		r.borrow(MiB)
		_ = r.send(wire.OpAnnounce, wire.AppendCount(nil, MiB))
	}},
	{"a second failover", "not in use", func(r *rogue, _ net.Conn) {
		r.failOver()
		_ = r.record(wire.Record{Type: wire.Switch, Epoch: 1}, nil)
	}},
	{"a flood of handshake lines", "out of turn", func(r *rogue, _ net.Conn) {
		line, _ := (&wire.Line{Ready: &wire.Ready{}}).Encode(wire.DiallerWord)
		for i := 0; i < 100 && r.record(wire.Record{Type: wire.Handshake}, line) == nil; i++ {
		}
	}},
	{"a short frame", "a frame of 3 bytes", func(r *rogue, _ net.Conn) { _ = r.post(rdma.Send{Op: rdma.OpSend}, []byte{1, 2, 3}) }},
	frameOffence("an unknown frame", "type 99", 99, nil),
	frameOffence("a short target", "type 5 with a body of 1", wire.OpTarget, []byte{0}),
	frameOffence("a gap in the stream", "offset 7", wire.OpData, []byte{0}, func(h *wire.Header) { h.Offset = 7 }),
	frameOffence("an acknowledgement of nothing", "acknowledgement of 1", wire.OpUpdate, nil, func(h *wire.Header) { h.Ack = 1 }),
	frameOffence("too many credits", "credits for", wire.OpUpdate, nil, func(h *wire.Header) { h.Credits, h.SlotSize = 200, 8 }),
	frameOffence("credits for empty slots", "slots of 0 bytes", wire.OpUpdate, nil, func(h *wire.Header) { h.Credits = 1 }),
	frameOffence("an empty grant", "gives no credit", wire.OpGrant, nil),
	frameOffence("a write without a target", "without a target", wire.OpWritten, wire.AppendCount(nil, 1)),
	frameOffence("a target unasked", "nobody asked", wire.OpTarget, wire.AppendTarget(nil, 4096, 1, 4096)),
	frameOffence("a return unasked", "not recalled", wire.OpReturn, nil),
	frameOffence("room that it never had", "vacated", wire.OpVacated, wire.AppendCount(nil, 1)),
	frameOffence("a note without stripes", "not agreed on", wire.OpNote, (&wire.Note{Kind: wire.NoteWant}).Append(nil)),
	recordOffence("an unknown record", "type 99", wire.Record{Type: 99}),
	recordOffence("a huge record", "body of 4294967295", wire.Record{Type: wire.Data, Length: math.MaxUint32}),
	recordOffence("payload on both links", "payload over TCP", wire.Record{Type: wire.Data, Length: 4}),
	recordOffence("a switch from another link", "link 7", wire.Record{Type: wire.Switch, Epoch: 7}),
	recordOffence("two ends", "second end", wire.Record{Type: wire.Fin, Offset: 5}, wire.Record{Type: wire.Fin, Offset: 6}),
	recordOffence("an end that was never sent", "has not reached", wire.Record{Type: wire.FinAck}),
	recordOffence("a garbled handshake line", "not a verbline", wire.Record{Type: wire.Handshake, Length: 4}),
	recordOffence("an empty handshake line", "EOF", wire.Record{Type: wire.Handshake}),
}

func (s *testServer) expectProtocolErrors(offences []offence) {
	for _, offence := range offences {
		r, victim := s.admit()
		offence.commit(r, victim)
		err := s.drain(victim)
		assert.ErrorIs(s, err, syscall.EPROTO, offence.name)
		assert.ErrorContains(s, err, offence.text, offence.name)
		r.hangUp()
	}
}

// attacks need more than one rogue, or end otherwise than in a protocol error.
var attacks = []struct {
	name   string
	commit func(*testServer)
}{
	{"offences", func(s *testServer) {
		s.expectProtocolErrors(majorOffences)
		s.expectProtocolErrors(minorOffences)
	}},
	{"flood", floodPastCredits},
	{"tokens", misuseTokens},
	{"stale key", useStaleKeys},
	{"another's key", useAnothersKey},
	{"deaf", askAndNeverListen},
	{"tails", sendFalseTails},
	{"write after a tail", writeAfterATail},
}

func TestRoguesHarmNobodyElse(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		for _, attack := range attacks {
			t.Run(profile.Name+"/"+attack.name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					fabric := simdev.NewFabric()
					s := simulatedServer(rig.NewBubble(t, fabric, profile, conn.Config{}, conn.Config{}))
					s.besideHealthyTraffic(func() { attack.commit(s) })
					for _, violation := range fabric.Violations() {
						assert.Equal(t, "flood", attack.name, violation)
						assert.Contains(t, violation, "found no receive")
					}
				})
			})
		}
	}
}

func TestDeviceRoguesHarmNobodyElse(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		for _, attack := range attacks {
			t.Run(attack.name, func(t *testing.T) {
				s := deviceServer(t, device, conn.Config{})
				s.besideHealthyTraffic(func() { attack.commit(s) })
			})
		}
	})
}

// Either the server sees a frame too many, or the device finds no receive for it.
func floodPastCredits(s *testServer) {
	r, victim := s.admit()
	r.withholdsCredits = true
	var err error
	for i := 0; err == nil; i++ {
		require.Less(s, i, 1000)
		h := wire.Header{Op: wire.OpData, Offset: uint32(r.stream.Offset)}
		err = r.sendRaw(h, r.next(1))
	}
	r.hangUp()
	assert.Error(s, s.drain(victim))
	assert.LessOrEqual(s, rig.StatsOf(s, victim).BytesReceived, int64(16))
}

func misuseTokens(s *testServer) {
	refused := func(r *rogue, token []byte, what string) {
		assert.ErrorIs(s, r.requestQueuePair(token), rdma.ErrRejected, what)
		r.dropQueuePair()
	}
	s.healthyTurn <- struct{}{} // Its loans would count too.
	thief, pinned := s.greet(), s.server.Stats().Pinned
	wrong := append([]byte{thief.offer.Token[0] ^ 1}, thief.offer.Token[1:]...)
	refused(thief, wrong, "a wrong token")
	refused(thief, nil, "no token")
	assert.LessOrEqual(s, s.server.Stats().Pinned, pinned)
	<-s.healthyTurn

	// Its owner has used it, but is still in the handshake.
	owner := s.greet()
	require.NoError(s, owner.requestQueuePair(owner.offer.Token))
	require.NotNil(s, owner.receiveLine().Ready)
	refused(thief, owner.offer.Token, "a token in use")
	require.NoError(s, owner.qp.Prove(owner.ctx, true))

	owner, victim := s.admit()
	refused(thief, owner.offer.Token, "the token of a live connection")
	owner.sync()
	require.NoError(s, testbed.Expect(victim, rogueSeed, 1))

	quitter := s.greet()
	quitter.sendLine(wire.Line{Verdict: &wire.Verdict{Refusal: &wire.Reason{Code: "path"}}})
	require.NotNil(s, quitter.receiveLine().Verdict)
	_, err := s.listener.Accept()
	require.NoError(s, err)
	refused(thief, quitter.offer.Token, "the token of a handshake that is over")
}

// refusedWrite fails unless a WRITE ends the rogue's queue pair. iWARP completes
// it before the peer has had its say.
func refusedWrite(r *rogue, err error) {
	if err == nil {
		err = r.until(func() bool { return false })
	}
	require.Error(r, err)
}

func useStaleKeys(s *testServer) {
	junk := make([]byte, 4*KiB)
	r, victim := s.admit()
	returned := r.borrow(100 * KiB)
	require.NoError(s, r.write(returned, junk))
	require.NoError(s, r.until(func() bool { return r.recalled }))
	require.NoError(s, r.send(wire.OpReturn, nil))
	r.sync()

	// The next borrower may well be given the same addresses.
	next, nextVictim := s.admit()
	lent := next.borrow(100 * KiB)
	data := next.next(len(junk))
	require.NoError(s, next.write(lent, data))
	refusedWrite(r, r.write(returned, junk))
	r.hangUp()
	assert.Error(s, s.drain(victim))
	next.commit(len(data), nextVictim)

	next.hangUp()
	assert.Error(s, s.drain(nextVictim))
	late, _ := s.admit()
	late.sync()
	refusedWrite(late, late.write(lent, junk))
}

// commit adds the last n bytes, which have been written to the target, to the
// stream, and expects them to arrive intact.
func (r *rogue) commit(n int, victim net.Conn) {
	require.NoError(r, r.send(wire.OpWritten, wire.AppendCount(nil, uint64(n)), func(h *wire.Header) { h.Offset -= uint32(n) }))
	require.NoError(r, testbed.Expect(victim, rogueSeed, n))
}

// Without windows, a key is good for whoever knows it: docs/security.md says so.
// It must still open no more than its target.
func useAnothersKey(s *testServer) {
	owner, victim := s.admit()
	target := owner.borrow(100 * KiB)
	data := owner.next(4 * KiB)
	require.NoError(s, owner.write(target, data))

	beyond := target
	beyond.Addr += uint64(target.Size)
	thief, _ := s.admit()
	refusedWrite(thief, thief.write(beyond, make([]byte, 1)))
	if s.windows {
		thief, _ = s.admit()
		refusedWrite(thief, thief.write(target, make([]byte, len(data))))
	}
	owner.commit(len(data), victim)
	refusedWrite(owner, owner.write(beyond, make([]byte, 1)))
}

// Every probe asks for an answer, and the rogue reads none.
func askAndNeverListen(s *testServer) {
	r, victim := s.admit()
	var probes []byte
	for range 1000 {
		probes = (&wire.Record{Type: wire.Probe, Epoch: 1}).Append(probes)
	}
	before, goroutines := rig.LiveHeap(), runtime.NumGoroutine()
	for range 20 {
		_, err := r.socket.Write(probes)
		require.NoError(s, err)
	}
	require.NoError(s, r.record(wire.Record{Type: wire.Fin}, nil))
	_, err := victim.Read(make([]byte, 1))
	require.Equal(s, io.EOF, err)
	assert.Less(s, rig.LiveHeap()-before, int64(512*KiB))
	assert.Less(s, runtime.NumGoroutine()-goroutines, 20)
}

func TestPayloadWithAFalseAcknowledgementEndsTheRead(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		for _, onTCP := range []bool{false, true} {
			r, victim := simulatedServer(b).admit()
			if onTCP {
				r.failOver()
				require.NoError(b, r.record(wire.Record{Type: wire.Data, Ack: 99}, r.next(1)))
			} else {
				require.NoError(b, r.send(wire.OpData, []byte{0}, func(h *wire.Header) { h.Ack = 99 }))
			}
			_, err := victim.Read(make([]byte, 9))
			assert.ErrorIs(b, err, syscall.EPROTO)
		}
	})
}
