package main

import (
	"encoding/binary"
	"errors"
	"time"
)

// The client's first message is a handle to its memory, and the rest are requests.

// A kind is a request's method, or a reply's status.
type kind uint8

const (
	succeeded kind = iota
	failed         // The body says why.
	timedOut

	echo        // The reply has the request's body.
	sleep       // The body is a duration, to show a call that outlasts its deadline.
	read        // The body is extents, which the server puts in the client's memory.
	write       // The body is extents, which the server gets from there.
	readInReply // The body is one extent, whose bytes are the reply's body. See [client.ReadInReply].
)

const (
	headerSize = 17
	extentSize = 24
	maxRequest = 4 << 10
)

var (
	errMalformed = errors.New("a malformed message")
	errTooLarge  = errors.New("the request is too large")
)

// A header begins each request and reply.
type header struct {
	id      uint64 // The client chooses it, and the reply repeats it.
	kind    kind
	timeout time.Duration // This is the time that is left, since the two clocks may differ. Zero is no limit.
}

func (h header) encode() []byte {
	b := binary.LittleEndian.AppendUint64(make([]byte, 0, headerSize), h.id)
	return binary.LittleEndian.AppendUint64(append(b, byte(h.kind)), uint64(h.timeout))
}

func decodeHeader(b []byte) (header, error) {
	if len(b) != headerSize {
		return header{}, errMalformed
	}
	return header{id: binary.LittleEndian.Uint64(b), kind: kind(b[8]), timeout: time.Duration(binary.LittleEndian.Uint64(b[9:]))}, nil
}

// An extent is bytes that move between the client's memory and the server's volume.
type extent struct{ memory, volume, size int }

func encodeExtents(extents ...extent) (b []byte) {
	for _, e := range extents {
		for _, n := range []int{e.memory, e.volume, e.size} {
			b = binary.LittleEndian.AppendUint64(b, uint64(n))
		}
	}
	return b
}

func decodeExtents(b []byte) (extents []extent, err error) {
	if len(b)%extentSize != 0 {
		return nil, errMalformed
	}
	for ; len(b) > 0; b = b[extentSize:] {
		field := func(i int) int { return int(binary.LittleEndian.Uint64(b[8*i:])) }
		extents = append(extents, extent{memory: field(0), volume: field(1), size: field(2)})
	}
	return extents, nil
}
