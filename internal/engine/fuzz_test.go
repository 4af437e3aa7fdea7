package engine_test

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A script is a run of steps of five bytes: an action, what it acts on, a size,
// and for a lie the place in the frame or record and the bits to flip there.
// Starting from the truth takes the fuzzer past the first check.
const (
	stepSize = 5
	maxSteps = 200
)

const (
	sendFrame byte = iota
	sendRecord
	appRead
	appWrite
	appCloseWrite
	appClose
	wait
	breakPath
	rejoin
	announceTail
	actions

	hasty = 0x80 // the engine gets no time before the next step
)

type step [stepSize]byte

func script(steps ...step) (b []byte) {
	for _, s := range steps {
		b = append(b, s[:]...)
	}
	return b
}

func frameStep(op wire.Op, size byte) step        { return step{sendFrame, byte(op), size} }
func recordStep(kind wire.Type, size byte) step   { return step{sendRecord, byte(kind), size} }
func (s step) flip(at byte, bits wire.Flags) step { s[3], s[4] = at, byte(bits); return s }

// size runs from 1 to 65,026.
func (s step) size() int { return 1 + int(s[2])*int(s[2]) }

// A player runs a script against an engine, as its peer and as its application.
type player struct {
	*peer
	read, written uint64
	garbled       bool // a lie may have changed the peer's own payload
	finSent       bool
	lastErr       error
}

// A setup has the device in its low bits, and these in the others.
const (
	onRails     = 0x10 // The hosts have several ports, unless the setup is featureless.
	late        = 0x20 // The connection begins on the socket, unless it is strict.
	featureless = 0x40
	strict      = 0x80
)

func play(t *testing.T, setup byte, steps []byte, check func(*player)) {
	synctest.Test(t, func(t *testing.T) {
		profile := []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE(), simdev.QIB()}[setup%onRails%3]
		features := []wire.Features{wire.Supported, 0}[setup&featureless/featureless]
		if setup&onRails == 0 {
			features &^= wire.Tethers
		}
		p := &player{peer: newPeerWith(t, features, profile, setup&strict != 0, false, setup&(late|strict) == late)}
		for s := range slices.Chunk(steps[:min(len(steps)/stepSize, maxSteps)*stepSize], stepSize) {
			p.do(step(s))
			if s[0]&hasty == 0 {
				p.settle(3 * time.Millisecond)
			}
			require.LessOrEqual(t, uint64(p.engine.Stats().Received)-p.read, uint64(2<<20), "unread bytes")
			require.LessOrEqual(t, p.sim.Live().Pinned, int64(6<<20))
		}
		for p.readSome(64<<10) > 0 {
		}
		if check != nil {
			check(p)
		}
	})
}

func (p *player) do(s step) {
	// lie changes the header, or a body that is not payload.
	lie := func(b []byte, header int, payload bool) []byte {
		if payload {
			b[int(s[3])%header] ^= s[4]
		} else {
			b[int(s[3])%len(b)] ^= s[4]
		}
		p.garbled = p.garbled || s[4] != 0 && s[3] != 1
		return b
	}
	switch s[0] &^ hasty % actions {
	case sendFrame:
		op := wire.Op(s[1] % 13)
		p.garbled = p.garbled || op == wire.OpWritten && p.target.Size == 0
		p.post(rdma.Send{Op: rdma.OpSend}, lie(p.frame(op, s.size()), wire.HeaderSize, op == wire.OpData))
	case sendRecord:
		kind := wire.Type(s[1] % 11)
		record := lie(p.record(kind, s.size()), wire.RecordSize, kind == wire.Data || kind == wire.Tail)
		p.finSent = p.finSent || kind == wire.Fin || p.garbled
		_, _ = p.socket.Write(record) // The engine may have hung up.
	case announceTail:
		p.finSent = true
		_, _ = p.socket.Write(p.lastFin(s.size()))
	case appRead:
		p.readSome(s.size())
	case appWrite:
		_ = p.engine.Bytes.SetWriteDeadline(time.Now().Add(time.Millisecond))
		n, _ := p.engine.Bytes.Write(streamAt(p.written, s.size()))
		p.written += uint64(n)
	case appCloseWrite:
		_ = p.engine.CloseWrite()
	case appClose:
		began := time.Now()
		_ = p.engine.Close()
		require.LessOrEqual(p, time.Since(began), 10*time.Second)
	case wait:
		p.settle(time.Duration(s[2]) * 10 * time.Millisecond)
	case breakPath:
		p.fabric.BreakAfter(int(s[2] % 8))
	case rejoin:
		p.fabric.BreakAfter(0)
		if _, onRDMA, _ := p.engine.Path(); !onRDMA && p.engine.SendLine([]byte("yes"), true) == nil {
			p.settle(time.Millisecond)
			p.engine.Rejoin(p.newLink())
		}
	}
}

func (p *player) readSome(size int) int {
	_ = p.engine.Bytes.SetReadDeadline(time.Now().Add(time.Millisecond))
	buffer := make([]byte, size)
	n, err := p.engine.Bytes.Read(buffer)
	require.True(p, p.garbled || bytes.Equal(streamAt(p.read, n), buffer[:n]), "wrong data at offset %d", p.read)
	require.False(p, errors.Is(err, io.EOF) && !p.finSent, "a clean end without a FIN")
	p.read, p.lastErr = p.read+uint64(n), err
	return n
}

// Honest scripts, each of which ends with the peer's FIN.
var (
	fin = recordStep(wire.Fin, 0)

	eagerly = []step{
		frameStep(wire.OpData, 3), {appWrite, 0, 20}, frameStep(wire.OpData, 99).flip(1, wire.MoreWaiting|wire.AckNow), {appRead, 0, 2},
		frameStep(wire.OpData, 99).flip(1, wire.Blocked), frameStep(wire.OpUpdate, 0), {wait, 0, 200}, frameStep(wire.OpUpdate, 0), fin,
	}
	borrowing = []step{
		frameStep(wire.OpAnnounce, 255), frameStep(wire.OpWritten, 255), {appRead, 0, 99}, frameStep(wire.OpWritten, 200),
		{wait, 0, 200}, frameStep(wire.OpReturn, 0), fin,
	}
	lending = []step{
		{appWrite, 0, 200}, frameStep(wire.OpTarget, 0), frameStep(wire.OpVacated, 0), frameStep(wire.OpRecall, 0),
		frameStep(wire.OpData, 1), {appCloseWrite}, fin,
	}
	switching = []step{
		frameStep(wire.OpData, 9), {appWrite, 0, 60}, {breakPath, 0, 1}, frameStep(wire.OpData, 9), recordStep(wire.Switch, 5),
		recordStep(wire.Data, 200), {appWrite, 0, 255}, recordStep(wire.Update, 0), recordStep(wire.Handshake, 4),
		{rejoin}, frameStep(wire.OpData, 9), {appWrite, 0, 9}, recordStep(wire.Switch, 0), recordStep(wire.Data, 1), fin,
	}
	probing = []step{
		{appWrite, 0, 3}, frameStep(wire.OpData, 1), recordStep(wire.Probe, 0), {wait, 0, 150}, recordStep(wire.Arrivals, 0),
		fin.flip(1, wire.Closed),
	}

	// This needs rails.
	marking = []step{
		recordStep(wire.Mark, 0), recordStep(wire.Switch, 0), {appWrite, 0, 60}, recordStep(wire.Data, 9), recordStep(wire.Mark, 0),
		{wait, 0, 100}, recordStep(wire.Update, 0), recordStep(wire.Mark, 0), {rejoin}, frameStep(wire.OpData, 9), fin,
	}

	// Any of the others may follow this one.
	moving = []step{recordStep(wire.Data, 30), {appWrite, 0, 50}, {appRead, 0, 3}, recordStep(wire.Handshake, 4), {rejoin}}

	// The Fin is 101 bytes ahead. A frame brings 26 of them, and the tail's pieces 5, 5, 61, 3 and 1.
	tailing = []step{
		frameStep(wire.OpData, 9), frameStep(wire.OpAnnounce, 255), frameStep(wire.OpWritten, 99), {announceTail, 0, 10},
		frameStep(wire.OpData, 5), recordStep(wire.Tail, 3), {appRead, 0, 9}, recordStep(wire.Tail, 3), recordStep(wire.Tail, 11), recordStep(wire.Tail, 2), recordStep(wire.Tail, 0),
	}
)

// Or the fuzzer would start from scripts that end at their first step.
func TestSeedScriptsAreHonest(t *testing.T) {
	for i, steps := range [][]step{eagerly, borrowing, lending, switching, probing, tailing} {
		for setup, steps := range map[byte][]step{0: steps, 1: steps, 2: steps, late: slices.Concat(moving, steps), onRails: steps} {
			play(t, setup, script(steps...), func(p *player) {
				require.Equal(p, io.EOF, p.lastErr, "script %d", i)
				require.False(p, p.garbled)
				require.Equal(p, p.sent, p.read)
				require.Equal(p, p.written, p.received)
			})
		}
	}
}

func TestMarksNeedTheFeature(t *testing.T) {
	play(t, onRails, script(marking...), func(p *player) { require.Equal(p, io.EOF, p.lastErr) })
	play(t, 0, script(marking...), func(p *player) { require.ErrorIs(p, p.lastErr, syscall.EPROTO) })
}

// fuzz seeds with the scripts as they are, and with a lie in each step.
func fuzz(f *testing.F, leaveOut func(step) bool, scripts ...[]step) {
	for i, steps := range scripts {
		f.Add(byte(strict), script(steps...))
		f.Add(byte(featureless), script(steps...))
		f.Add(byte(strict|onRails), script(steps...))
		f.Add(byte(late), script(slices.Concat(moving, steps)...))
		for at, s := range steps {
			f.Add(byte(i+at), script(slices.Replace(slices.Clone(steps), at, at+1, s.flip(byte(5*at), 0x41))...))
		}
	}
	f.Fuzz(func(t *testing.T, setup byte, steps []byte) {
		var kept []byte
		for s := range slices.Chunk(steps[:len(steps)/stepSize*stepSize], stepSize) {
			if !leaveOut(step(s)) {
				kept = append(kept, s...)
			}
		}
		play(t, setup, kept, nil)
	})
}

func (s step) liesIn(action byte) bool { return s[0]&^hasty%actions == action && s[4] != 0 }

// FuzzFrames lies on the RDMA link only, and FuzzRecords on the TCP link only.
// Either may say true things out of turn on both.
func FuzzFrames(f *testing.F) {
	fuzz(f, func(s step) bool { return s.liesIn(sendRecord) }, eagerly, borrowing, lending, switching, tailing)
}

func FuzzRecords(f *testing.F) {
	closing := []step{{appWrite, 0, 9}, {appClose}, recordStep(wire.FinAck, 0)}
	for at, s := range marking {
		f.Add(byte(onRails), script(slices.Replace(slices.Clone(marking), at, at+1, s.flip(byte(8+at%2*8), 0x41))...))
	}
	fuzz(f, func(s step) bool { return s.liesIn(sendFrame) }, switching, probing, closing, tailing, marking)
}
