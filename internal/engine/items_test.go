package engine_test

import (
	"bytes"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

func TestItemThatBreaksARuleEndsTheConnection(t *testing.T) {
	type args = [wire.MaxArgs]uint64
	const readable, open = 1, 0 // how far each window's number lies below the newest
	do := func(verb wire.Verb, window, offset, size uint64, operand int) wire.Item {
		return wire.Item{Tag: wire.Do, Mode: uint8(verb), Payload: operand, Args: args{window, offset, size}}
	}
	begin, opening := wire.Item{Tag: wire.Begin, Args: args{9}}, wire.Item{Tag: wire.Open, Args: args{5}}

	for said, items := range map[string][]wire.Item{
		"an item of type 0":         {{}},
		"a header of 9 bytes":       {{Tag: wire.Whole, Aux: 9, Payload: 8}},
		"over the limit of 1048576": {{Tag: wire.Begin, Args: args{1<<20 + 1}}},
		"with room for 524288":      {{Tag: wire.Whole}, {Tag: wire.Whole, Payload: 512<<10 - 127}},
		"in the middle of another":  {begin, begin},
		"10 bytes of a body":        {begin, {Tag: wire.Body, Payload: 10}},
		"9 bytes of a body":         {{Tag: wire.Begin, Mode: 1, Args: args{9}}, {Tag: wire.Body, Payload: 9}},
		"withdrawal of no message":  {{Tag: wire.Abort}},
		"a queued offer of 9 bytes": {{Tag: wire.Begin, Mode: wire.Queued, Args: args{9}}},
		"offer 1, which is not":     {begin, {Tag: wire.Settle, Args: args{1}}},
		"end of its messages":       {{Tag: wire.End}},
		"when 0 were sent":          {{Tag: wire.Room, Args: args{1}}},
		"window 5, after window 5":  {opening, opening},
		"which was not asked for":   {{Tag: wire.Revoked, Args: args{5}}},
		"for no operation":          {{Tag: wire.Done}},
		"operation 7/":              {do(7, open, 0, 8, 0)},
		"with an operand of 9":      {do(wire.Put, open, 0, 8, 9)},
		"rights do not allow":       {do(wire.Put, readable, 0, 8, 8)},
		"8 bytes at offset 8185":    {do(wire.Put, open, windowSize-7, 8, 8)},
		"8 bytes at offset -1":      {do(wire.Get, open, 1<<64-1, 8, 0)},
		"not aligned":               {do(wire.Accumulate, open, 4, 8, 8)},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := &itemPlayer{peer: newPeer(t, simdev.MLX5(), false, true)}
			p.memory = must(p.pool.Get(5 * windowSize))
			defer p.memory.Release()
			for _, s := range []step{{appExpose, 0}, {appExpose, 1}} {
				p.do(s)
				p.catchUp(3 * time.Millisecond)
			}
			p.calls.Wait()
			for _, it := range items {
				if it.Tag == wire.Do {
					it.Args[0] = p.window - it.Args[0]
				}
				p.toSend.Write(append(it.Append(nil), streamAt(0, min(it.Payload, 100))...))
			}
			p.flush()
			p.settle(time.Second)

			_, err := p.engine.Messages.Expose(t.Context(), p.memory, wire.MayRead)
			assert.ErrorIs(t, err, syscall.EPROTO, said)
			assert.ErrorContains(t, err, said)
			assert.Equal(t, len(p.memory.Bytes), bytes.Count(p.memory.Bytes, []byte{0}), said)
		})
	}
}
