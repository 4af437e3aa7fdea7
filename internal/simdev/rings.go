package simdev

import (
	"math/bits"

	"github.com/verbline/verbline/internal/verbs"
)

// Rings is how a provider of rdma-core sizes its queues. With the zero value a queue
// has the size that was asked for, and lies in the kernel's memory, where it costs no
// locked memory.
type Rings struct {
	// cq returns the bytes that a completion queue pins.
	cq func(entries int) int

	// qp returns the sizes that a request is granted, and the bytes of each buffer
	// that it pins. The kernel counts each buffer's whole pages.
	qp func(asked verbs.QPCaps) (granted verbs.QPCaps, buffers []int)

	// doorbell is what each queue takes of the pages that a context's queues share.
	doorbell int
}

// mlx5Rings leave room for a window's bind in every request, and add the inline data
// to that. The send and receive rings share a buffer.
func mlx5Rings() Rings {
	const bind, inlineHeader, scatter = 192, 4, 16
	return Rings{
		doorbell: 64,
		cq:       func(entries int) int { return powerOfTwo(entries+1) * 64 },
		qp: func(caps verbs.QPCaps) (verbs.QPCaps, []int) {
			request := roundUp(bind+max(scatter, inlineHeader+caps.Inline), 64)
			send, receives := powerOfTwo(caps.SendDepth*request), powerOfTwo(caps.RecvDepth)
			granted := verbs.QPCaps{SendDepth: send / request, RecvDepth: receives, Inline: request - bind - inlineHeader}
			return granted, []int{send + receives*scatter}
		},
	}
}

// bnxtRings have requests of a fixed size, as on all but the newest cards. The send
// ring has 129 spare entries, and a table of sequence numbers.
func bnxtRings() Rings {
	const request, sequence, spare = 128, 16, 129
	return Rings{
		cq: func(entries int) int { return powerOfTwo(entries+1) * 32 },
		qp: func(caps verbs.QPCaps) (verbs.QPCaps, []int) {
			return caps, []int{powerOfTwo(caps.SendDepth+spare) * (request + sequence), powerOfTwo(caps.RecvDepth+1) * request}
		},
	}
}

// qedrRings make every request as long as the longest.
func qedrRings() Rings {
	return Rings{
		cq: func(entries int) int { return (entries + 1) * 32 },
		qp: func(caps verbs.QPCaps) (verbs.QPCaps, []int) {
			return caps, []int{caps.SendDepth * 288, caps.RecvDepth * 64}
		},
	}
}

// irdmaRings are the X722's. They are counted in quanta, of which the send ring keeps
// 258 back, and each buffer ends with a shadow area.
func irdmaRings() Rings {
	const quantum, spare, shadow = 32, 258, 64
	return Rings{
		cq: func(entries int) int { return roundUp((entries+1)*32, hardwarePage) + shadow },
		qp: func(caps verbs.QPCaps) (verbs.QPCaps, []int) {
			each := 1
			if caps.Inline > 16 {
				each = 2
			}
			send, receive := powerOfTwo(caps.SendDepth*each+spare), powerOfTwo(caps.RecvDepth*4+1)
			caps.SendDepth = (send - spare) / each
			return caps, []int{roundUp(send*quantum, hardwarePage) + roundUp(receive*quantum, hardwarePage) + shadow}
		},
	}
}

// manaRings are four for each queue pair, as requester and responder each send and
// receive. A few words that the provider shares with the card follow the first.
func manaRings() Rings {
	const shared = 8
	ring := func(bytes int) int { return roundUp(powerOfTwo(bytes), hardwarePage) }
	return Rings{
		cq: func(entries int) int { return ring(entries * 64) },
		qp: func(caps verbs.QPCaps) (verbs.QPCaps, []int) {
			return caps, []int{ring(caps.SendDepth*64) + shared, hardwarePage, hardwarePage, ring(caps.RecvDepth * 32)}
		},
	}
}

// hardwarePage is the page of a card, whatever the host's is.
const hardwarePage = 4 << 10

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

func powerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

// pinRing charges a new queue's buffers and its doorbell to the lock limit, if they
// fit. It returns the size of the buffers.
func (d *device) pinRing(buffers ...int) (pinned int64, ok bool) {
	h := d.a.host
	for _, bytes := range buffers {
		pinned += h.wholePages(0, bytes)
	}
	d.addDoorbells(1)
	ok = h.pin(pinned)
	if !ok {
		d.addDoorbells(-1)
	}
	return pinned, ok
}

func (d *device) unpinRing(pinned int64) {
	d.a.host.live.Pinned -= pinned
	d.addDoorbells(-1)
}

func (d *device) addDoorbells(n int) {
	h := d.a.host
	h.doorbellPages -= h.wholePages(0, d.doorbellBytes)
	d.doorbellBytes += n * d.a.Rings.doorbell
	h.doorbellPages += h.wholePages(0, d.doorbellBytes)
}
