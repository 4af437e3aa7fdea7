package main

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
)

const kib = 1 << 10

// A side is one of the two peers.
type side int

const (
	dialler side = iota
	listener
)

func (s side) other() side { return dialler + listener - s }

// closingRound names the data that is sent just before a connection closes.
const closingRound = -1

// noise is the same in both peers. Every payload is a slice of it.
var noise = func() []byte {
	b := make([]byte, 2048*kib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // It never fails.
	return b
}()

// payload returns the bytes that a side sends as one item of a round. They differ
// with each argument, so data that is stale, repeated or reflected does not pass.
func (s side) payload(round, item, size int) []byte {
	start := rand.New(rand.NewPCG(uint64(round), uint64(2*item+int(s)))).IntN(len(noise) - size)
	return noise[start : start+size]
}

func expectBytes(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	if len(got) != len(want) {
		return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
	}
	first := 0
	for got[first] == want[first] {
		first++
	}
	return fmt.Errorf("byte %d of %d is %#x, want %#x", first, len(got), got[first], want[first])
}

func expectError(call string, got, want error) error {
	if errors.Is(got, want) {
		return nil
	}
	return fmt.Errorf("%s: got the error %q, want %q", call, fmt.Sprint(got), want.Error())
}

// during says in what an error arose. It returns nil for nil.
func during(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, err)
}
