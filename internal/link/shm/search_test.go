package shm

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// This file searches the protocol by which a side sleeps and is woken. Each step of a
// thread is one access to shared state, and the steps interleave in every order, which is
// all that sequentially consistent atomics allow.
//
// The side under test has a poller, and a writer that waits for room at some point. Its peer
// publishes frames and consumes, in either order, and rings as the link does.

// A flaw is a change to the protocol that the search must find out.
type flaw uint8

const (
	sound flaw = iota
	noSecondLook
	sameNapAfterWaking
	ringBeforePublishing
	noLookAfterAwaiting
	neverEmptied
)

const (
	modelFrames = 5
	modelSweep  = 2 // It stands for napsPerSweep.
	modelSocket = 3 // The socket holds one more byte than that.
)

type pollerStep uint8

const (
	pollFrame pollerStep = iota
	pollRoom
	beginRead // The netpoller forgets earlier events.
	newNap
	storeNap
	lookAtFrame
	lookAtRoom
	parked
	wokenFrame
	wokenRoom
	clearNap
	process
)

type peerStep uint8

const (
	choose peerStep = iota
	publishLate
	loadAwaits
	loadNap
	ringBell
)

type writerStep uint8

const (
	storeAwaits writerStep = iota
	loadConsumed
	blocked
	hasRoom
)

type world struct {
	// These are in shared memory, or in the kernel.
	published, nap   uint8
	awaits, consumed bool
	bytes            uint8
	event            bool

	poller      pollerStep
	taken, naps uint8
	napping     bool

	writer writerStep

	peer      peerStep
	rungFor   uint8
	owesFrame bool
}

func (w world) roomHasCome() bool { return w.awaits && w.consumed }

func (w world) stepPoller(f flaw) []world {
	either := func(found bool, yes, no pollerStep) {
		w.poller = no
		if found {
			w.poller = yes
		}
	}
	switch hasFrame := w.taken < w.published; w.poller {
	case pollFrame:
		either(hasFrame, process, pollRoom)
	case pollRoom:
		either(w.roomHasCome(), process, beginRead)
	case beginRead:
		w.event, w.napping, w.poller = false, false, newNap
	case newNap:
		if !w.napping || f != sameNapAfterWaking {
			w.naps++
		}
		if (w.napping || w.naps%modelSweep == 0) && f != neverEmptied {
			w.bytes = 0
		}
		w.napping, w.poller = true, storeNap
	case storeNap:
		w.nap = w.naps
		either(f == noSecondLook, parked, lookAtFrame)
	case lookAtFrame:
		either(hasFrame, clearNap, lookAtRoom)
	case lookAtRoom:
		either(w.roomHasCome(), clearNap, parked)
	case parked:
		if !w.event {
			return nil
		}
		w.event, w.poller = false, wokenFrame
	case wokenFrame:
		either(hasFrame, clearNap, wokenRoom)
	case wokenRoom:
		either(w.roomHasCome(), clearNap, newNap)
	case clearNap:
		w.nap, w.poller = 0, process
	case process:
		if w.writer == loadConsumed {
			return nil // The writer has the engine's lock.
		}
		if w.roomHasCome() {
			w.awaits, w.writer = false, hasRoom
		}
		w.taken, w.poller = w.published, pollFrame
	}
	return []world{w}
}

func (w world) stepWriter(f flaw) []world {
	switch {
	case w.writer == storeAwaits:
		w.awaits, w.writer = true, loadConsumed
	case w.writer != loadConsumed:
		return nil
	case w.consumed && f != noLookAfterAwaiting:
		w.writer = hasRoom
	default:
		w.writer = blocked
	}
	return []world{w}
}

func (w world) stepPeer(f flaw) (next []world) {
	done := choose
	if w.owesFrame {
		done = publishLate
	}
	switch w.peer {
	case choose:
		if sends := w; w.published < modelFrames {
			sends.peer, sends.owesFrame = loadNap, f == ringBeforePublishing
			if !sends.owesFrame {
				sends.published++
			}
			next = append(next, sends)
		}
		if reads := w; !w.consumed {
			reads.consumed, reads.peer = true, loadAwaits
			next = append(next, reads)
		}
		return next
	case publishLate:
		w.published, w.owesFrame, w.peer = w.published+1, false, choose
	case loadAwaits:
		w.peer = choose
		if w.awaits {
			w.peer = loadNap
		}
	case loadNap:
		w.peer = done
		if w.nap != 0 && w.nap != w.rungFor {
			w.rungFor, w.peer = w.nap, ringBell
		}
	case ringBell:
		if w.bytes < modelSocket {
			w.bytes, w.event = w.bytes+1, true
		}
		w.peer = done
	}
	return []world{w}
}

// search returns the number of states, and of those in which the side sleeps on with work to do.
func search(f flaw) (states, lost int) {
	seen := map[world]bool{{}: true}
	for todo := []world{{}}; len(todo) > 0; {
		w := todo[len(todo)-1]
		todo = todo[:len(todo)-1]
		// The peer may fall silent after any whole operation.
		idle := w.poller == parked && !w.event && w.peer == choose && w.writer != loadConsumed
		if idle && (w.taken < w.published || w.writer == blocked && w.consumed) {
			lost++
		}
		for _, step := range []func(flaw) []world{w.stepPoller, w.stepWriter, w.stepPeer} {
			for _, next := range step(f) {
				if !seen[next] {
					seen[next], todo = true, append(todo, next)
				}
			}
		}
	}
	return len(seen), lost
}

func TestNoWakeUpIsLost(t *testing.T) {
	states, lost := search(sound)
	t.Logf("%d states", states)
	assert.Zero(t, lost)
}

func TestTheSearchFindsEachFlaw(t *testing.T) {
	for f := sound + 1; f <= neverEmptied; f++ {
		_, lost := search(f)
		assert.Positive(t, lost, "flaw %d", f)
	}
}
