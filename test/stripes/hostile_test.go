package stripes

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

func isNote(frame []byte) bool {
	return len(frame) > wire.HeaderSize && wire.Op(frame[0]) == wire.OpNote
}

// A lie is a frame that a peer sends in place of its first note of some kind.
type lie struct {
	name, text string
	inPlaceOf  wire.NoteKind
	op         wire.Op
	body       []byte
}

func noteLie(name, text string, inPlaceOf wire.NoteKind, note wire.Note) lie {
	return lie{name, text, inPlaceOf, wire.OpNote, note.Append(nil)}
}

// An Ask goes on the first rail, and a Ready on a further one.
var lies = []lie{
	noteLie("an unknown note", "type 99", wire.NoteAsk, wire.Note{Kind: 99}),
	{"a short note", "a note of 2 bytes", wire.NoteAsk, wire.OpNote, []byte{3, 0}},
	noteLie("a further rail's note on the first", "on the first rail", wire.NoteAsk, wire.Note{Kind: wire.NoteReady}),
	noteLie("the first rail's note on a further one", "on a further rail", wire.NoteReady, wire.Note{Kind: wire.NoteDown, Value: 1}),
	noteLie("an alias on no rail", "rail 7, which is not open", wire.NoteAsk, wire.Note{Kind: wire.NoteAsk, Value: 7}),
	noteLie("the end of no rail", "rail 7, which is not open", wire.NoteAsk, wire.Note{Kind: wire.NoteDown, Value: 7}),
	noteLie("the end of the first rail", "rail 0, which is not open", wire.NoteAsk, wire.Note{Kind: wire.NoteDown}),
	noteLie("a dialler that wants", "it is the dialler", wire.NoteAsk, wire.Note{Kind: wire.NoteWant}),
	noteLie("a garbled line", "not a verbline", wire.NoteAsk, wire.Note{Kind: wire.NoteLine, Value: 1, Text: []byte("GET / HTTP/1.1")}),
	noteLie("an alias unasked", "not asked for", wire.NoteReady, wire.Note{Kind: wire.NoteAlias}),
	noteLie("a confirmation unasked", "have landed", wire.NoteReady, wire.Note{Kind: wire.NoteConfirmed, Serial: 1}),
	{"payload on a further rail", "further rail", wire.NoteReady, wire.OpData, []byte{1}},
	{"a placed body on a further rail", "further rail", wire.NoteReady, wire.OpPlaced, wire.AppendCount(nil, 1)},
}

func TestALieEndsOnlyItsOwnConnection(t *testing.T) {
	for _, l := range lies {
		t.Run(l.name, func(t *testing.T) {
			striped(t, times(2, simdev.MLX5()), func(healthy *pair) {
				b := healthy.bubble
				liar := b.NewProcess(rig.Strict)
				p := &pair{MessageRig: b.MessagesFrom(liar), bubble: b, ports: 2}
				p.client, p.server = p.Pair()
				told := false
				liar.Sim.RewriteSends(func(_ string, frame []byte) []byte {
					if told || !isNote(frame) || wire.NoteKind(frame[wire.HeaderSize]) != l.inPlaceOf {
						return frame
					}
					told, frame[0] = true, byte(l.op)
					return append(frame[:wire.HeaderSize], l.body...)
				})
				_ = keepUp(time.Second, p.newTraffic(MiB).put) // It fails once the server has hung up.
				_, err := p.server.Receive(p.Briefly())
				assert.ErrorIs(p, err, syscall.EPROTO)
				assert.ErrorContains(p, err, l.text)

				require.NoError(p, healthy.Transfer(healthy.client, healthy.server, p.Kept(healthy.Client, 1, MiB), p.Kept(p.Server, 0, MiB)))
				assert.Len(p, healthy.server.Info().Rails, 2)
			})
		})
	}
}

// A peer names a key by its number, which may be that of another peer's key on the same device.
func TestNoAliasOpensAnotherPeersWindow(t *testing.T) {
	striped(t, times(2, simdev.MLX5()), func(victim *pair) {
		var stolen []byte
		victim.Client.Sim.RewriteSends(func(_ string, frame []byte) []byte {
			if isNote(frame) && wire.NoteKind(frame[wire.HeaderSize]) == wire.NoteAsk {
				stolen = frame[wire.HeaderSize+1:][:4]
			}
			return frame
		})
		b := victim.bubble
		thief := b.NewProcess(rig.Strict)
		p := &pair{MessageRig: b.MessagesFrom(thief), bubble: b, ports: 2}
		victim.warm(victim.newTraffic(MiB).put)
		require.NotNil(p, stolen)

		p.client, p.server = p.Pair()
		p.Widen(p.client, p.server, 2)
		asks := 0
		thief.Sim.RewriteSends(func(_ string, frame []byte) []byte {
			if isNote(frame) && wire.NoteKind(frame[wire.HeaderSize]) == wire.NoteAsk {
				asks += copy(frame[wire.HeaderSize+1:], stolen)
			}
			return frame
		})
		windows := p.Server.Sim.Live().Windows
		tr := p.newTraffic(MiB)
		p.warm(tr.put)
		require.NotZero(p, asks)
		assert.Equal(p, windows+1, p.Server.Sim.Live().Windows, "only its own window's first key")
	})
}

// FuzzNotes has one end change its notes. Each three bytes of a script say how many notes to
// pass over, which byte of the next to change, and which bits. Whatever comes of that, every
// call must return, no device may be misused, and nothing may be left on one.
func FuzzNotes(f *testing.F) {
	for setup := range byte(4) {
		f.Add(setup, []byte{})
	}
	for setup := range byte(2) {
		f.Add(3*setup, []byte{3, wire.HeaderSize + 9, 3})
		f.Add(1+setup, []byte{4, wire.HeaderSize, 6, 1, wire.HeaderSize + 1, 1, 0, wire.HeaderSize + 5, 2})
	}
	f.Fuzz(func(t *testing.T, setup byte, script []byte) {
		port := rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.IWARP = setup&2 != 0 })
		between(t, times(3, port), conn.Config{}, conn.Config{}, func(p *pair) {
			tr, lost, honest := p.newTraffic(MiB), p.rail(1), len(script) < 3
			p.pace()
			script := append([]byte(nil), script...)
			[]*rig.Party{p.Client, p.Server}[setup&1].Sim.RewriteSends(func(_ string, frame []byte) []byte {
				switch {
				case !isNote(frame) || len(script) < 3:
				case script[0]%16 > 0:
					script[0]--
				default:
					frame[int(script[1])%len(frame)] ^= script[2]
					script = script[3:]
				}
				return frame
			})
			var cancel context.CancelFunc
			p.Ctx, cancel = context.WithTimeout(p.Ctx, 20*time.Second)
			defer cancel()
			err := keepUp(time.Second/4, func() error { return rig.InTurn(tr.put, tr.sendBack) })
			lost.Cut()
			if err == nil {
				err = tr.all()
			}
			if honest {
				require.NoError(p, err)
				require.EqualValues(p, 1, p.lostRails())
			}
			_, _ = p.client.Close(), p.server.Close() // Either may have ended already.
		})
	})
}
