package shm

import (
	"context"
	"encoding/binary"
	"io"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

var genuine = forgery{size: largeSize, seals: seals}

// growWell moves to a large ring as an honest peer does.
func (r *rogue) growWell() {
	large, fd, err := makeSegment(largeSegments)
	require.NoError(r.tb, err)
	defer closeFile(fd)
	_ = r.socket.pass([]byte{0}, fd) // The victim may have gone.
	r.moveTo(large.bytes, grow)
	r.out.large.free()
	r.out.large = large
}

func (r *rogue) sendRecord(record wire.Record) {
	_, _ = r.tcp.Write(record.Append(nil)) // The victim may have gone.
}

func (r *rogue) expectRefusal(text string) {
	require.NoError(r.tb, r.victim.Bytes.SetReadDeadline(time.Now().Add(testbed.Patience)))
	_, err := io.Copy(io.Discard, r.victim.Bytes)
	assert.ErrorIs(r.tb, err, syscall.EPROTO)
	assert.ErrorContains(r.tb, err, text)
}

func TestAnOffenceEndsTheConnection(t *testing.T) {
	for text, offend := range map[string]func(*rogue){
		"left in its ring":      func(r *rogue) { r.send(data, firstSize, 0, nil) },
		"of type 9":             func(r *rogue) { r.send(9, 0, 0, nil) },
		"of type 4":             func(r *rogue) { r.send(shrink, 0, 0, nil) },
		"of type 3":             func(r *rogue) { r.growWell(); r.send(grow, 0, 0, nil) },
		"but not the ring":      func(r *rogue) { r.send(grow, 0, 0, nil) },
		"an acknowledgement of": func(r *rogue) { r.send(data, 0, 5, nil) },
		"a link that cannot fail": func(r *rogue) {
			r.sendRecord(wire.Record{Type: wire.Switch, Epoch: 1})
		},
		"a second ring": func(r *rogue) {
			genuine.pass(t, r.socket, []byte{0})
			genuine.pass(t, r.socket, []byte{0})
			r.send(grow, 0, 0, nil)
		},
		"not sealed memory": func(r *rogue) {
			require.NoError(t, r.socket.pass([]byte{0}, int(os.Stderr.Fd())))
			r.send(grow, 0, 0, nil)
		},
		"that it has read": func(r *rogue) {
			r.own.consumed.Store(1 << 40)
			_, _ = r.victim.Bytes.Write(make([]byte, firstSize))
		},
		"in the window": func(r *rogue) {
			r.growWell()
			for range stream.InitialWindow/maxPayload + 1 {
				r.send(data, maxPayload, 0, nil)
			}
			<-r.victim.ended
		},
	} {
		t.Run(text, func(t *testing.T) {
			r := newRogue(t, false)
			offend(r)
			r.expectRefusal(text)
		})
	}
}

func TestAForgedLargeRingEndsTheConnection(t *testing.T) {
	for f, text := range forgeries(largeSize) {
		t.Run(text, func(t *testing.T) {
			r := newRogue(t, false)
			f.pass(t, r.socket, []byte{0})
			r.send(grow, 0, 0, nil)
			r.expectRefusal(text)
		})
	}
}

func TestAForgedFirstRingIsRefused(t *testing.T) {
	for f, text := range forgeries(firstSize) {
		t.Run(text, func(t *testing.T) {
			leavesNothing(t)
			host, err := Invite()
			require.NoError(t, err)
			defer host.Close()
			s, err := newSocket(unix.SOCK_STREAM)
			require.NoError(t, err)
			defer s.close()
			require.NoError(t, unix.Connect(int(s), host.address()))
			f.pass(t, s, host.Token[:])
			_, err = host.Admit()
			assert.ErrorContains(t, err, text)
		})
	}
}

func TestAPeerThatWithholdsStallsOnlyUntilTheDeadline(t *testing.T) {
	r := newRogue(t, false)
	require.NoError(t, unix.Shutdown(int(r.socket), unix.SHUT_WR))
	r.send(data, 0, 1<<30<<32, nil) // It offers a huge byte window, and reads nothing.
	before := Used()
	require.NoError(t, r.victim.Bytes.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	n, err := r.victim.Bytes.Write(make([]byte, 4<<20))
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Less(t, n, largeSize+firstSize)
	assert.LessOrEqual(t, Used(), before+largeSize)
	assert.NoError(t, r.victim.Close())
}

// A script is a fuzzer's input, which reads as zeros beyond its end.
type script []byte

func (s *script) bytes(n int) []byte {
	p := make([]byte, n)
	*s = (*s)[copy(p, *s):]
	return p
}

func (s *script) small() int   { return int(s.bytes(1)[0]) }
func (s *script) medium() int  { return int(binary.LittleEndian.Uint16(s.bytes(2))) }
func (s *script) word() uint64 { return binary.LittleEndian.Uint64(s.bytes(8)) }

// moves are what a rogue can do. The victim runs meanwhile.
var moves = []func(*rogue, *script){
	func(r *rogue, s *script) { p := s.bytes(s.small()); r.send(data, len(p), 0, p) },
	func(r *rogue, s *script) { r.send(data, s.medium(), uint64(s.small())|uint64(s.medium())<<40, nil) },
	func(r *rogue, s *script) { r.send(kind(s.small()), s.medium(), s.word(), nil) },
	func(r *rogue, _ *script) { r.send(wrap, 0, 0, nil) },
	func(r *rogue, _ *script) { r.growWell() },
	func(r *rogue, _ *script) { r.moveTo(r.out.small(), shrink) },
	func(r *rogue, s *script) { copy(r.out.first.bytes[s.medium()%firstSize:], s.bytes(s.small())) },
	func(r *rogue, s *script) { copy(r.out.ring[max(r.out.at-s.small(), 0):], s.bytes(s.small())) },
	func(r *rogue, s *script) { r.own.consumed.Store(uint64(s.medium()) << (s.small() % 50)) },
	func(r *rogue, s *script) { r.own.nap.Store(uint64(s.small())); r.own.awaits.Store(uint64(s.medium())) },
	func(r *rogue, s *script) {
		f := forgery{size: largeSize >> (s.small() % 3), seals: seals &^ s.small(), sparse: s.small()%2 == 1}
		f.pass(r.tb, r.socket, []byte{0})
	},
	func(r *rogue, s *script) {
		for range s.small() {
			r.socket.ring()
		}
	},
	func(r *rogue, s *script) { _ = unix.Shutdown(int(r.socket), s.small()%3) },
	func(r *rogue, s *script) {
		r.sendRecord(wire.Record{Type: wire.Type(s.small() % 16), Flags: wire.Flags(s.small()), Epoch: uint16(s.small() % 3), Offset: uint64(s.medium())})
	},
	func(*rogue, *script) { time.Sleep(20 * time.Microsecond) },
}

const maxMoves = 64

// FuzzHostilePeer passes if the victim neither crashes nor hangs, and frees all its rings.
func FuzzHostilePeer(f *testing.F) {
	for move := range moves {
		for _, first := range []byte{0, 1} {
			f.Add([]byte{first, 0, 200, 0, 2, 'h', 'i', 14, byte(move), 3, 1, 2, 3, 4, 5, 4, 1, 0, 100, 0, 0, 0, 14, 5, 0, 1, 'x'})
		}
	}
	whole := wire.Item{Tag: wire.Whole, Payload: 2}
	item := append(whole.Append(nil), "hi"...)
	f.Add(append([]byte{1, 0, 0, 0, byte(len(item))}, item...))

	f.Fuzz(func(t *testing.T, input []byte) {
		s := script(input)
		messages, toWrite := s.small()%2 == 1, make([]byte, 8*s.medium())
		r := newRogue(t, messages)
		var calls sync.WaitGroup
		if messages {
			calls.Go(func() {
				_ = r.victim.Messages.Send(context.Background(), &message.Outgoing{Size: len(toWrite)}, [][]byte{toWrite}, false)
			})
			calls.Go(r.victim.receiveAll)
		} else {
			calls.Go(func() { _, _ = r.victim.Bytes.Write(toWrite) })
			calls.Go(func() { _, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, r.victim.Bytes, make([]byte, 100)) })
		}
		for i := 0; i < maxMoves && len(s) > 0; i++ {
			moves[s.small()%len(moves)](r, &s)
		}
		require.NoError(t, r.tcp.Close())

		returned := make(chan struct{})
		go func() {
			calls.Wait()
			<-r.victim.ended
			close(returned)
		}()
		select {
		case <-returned:
		case <-time.After(testbed.Patience):
			t.Fatal("the victim hangs")
		}
	})
}

func (e *end) receiveAll() {
	for err := error(nil); err == nil; {
		_, _, err = e.Messages.Receive(context.Background(), func(_ []byte, size int) (message.Destination, error) {
			return message.Destination{Bytes: make([]byte, size)}, nil
		})
	}
}

// The peer asks for more as soon as a ring has been given up, and keeps every file.
func TestAPeerCanCollectFewRingsFromOneConnection(t *testing.T) {
	leavesNothing(t)
	victim, collector := newLinks(t)
	defer victim.Discard()
	defer collector.Discard()
	work := new(due.Set)
	victim.Attach(link.Conn{Stream: stream.New(stream.InitialWindow, stream.InitialWindow, work), Due: work})

	collected := 0
	for range 24 * time.Hour / link.SlowTickEvery {
		if victim.tryToGrow() {
			_, fd, err := collector.socket.receive(new(receipt))
			require.NoError(t, err)
			require.True(t, isMemory(fd))
			closeFile(fd) // The victim cannot tell this from keeping it.
			collected++
			require.LessOrEqual(t, collected, 18)
		}
		victim.SlowTick()
	}
	assert.Equal(t, 18, collected, "rings are still given up")
}
