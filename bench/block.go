package bench

import "github.com/verbline/verbline/conn"

// A block is memory to send from or receive into.
type block struct {
	bytes      []byte
	buffer     conn.Buffer // If registered is set, bytes is the start of this Buffer.
	registered bool
}

// plainBlock returns a block on Go's heap, with every page touched.
func plainBlock(size int) block {
	b := block{bytes: make([]byte, size)}
	fill(b.bytes, 1)
	return b
}

// registeredBlock returns a Buffer that lasts until the rank closes.
func (r *rank) registeredBlock(size int) (block, error) {
	buffer, err := r.transport.Alloc(size)
	if err != nil {
		return block{}, err
	}
	r.onClose(func() { _ = buffer.Release() })
	fill(buffer.Bytes(), 1)
	return block{buffer.Bytes(), buffer, true}, nil
}

// allocateBlocks gives each link its blocks. Plain ones serve every peer in turn. A
// Buffer is not shared, as it would be registered again for each connection.
func (r *rank) allocateBlocks() (err error) {
	if r.benchmark.Batched {
		return nil // Its memory is pinned later, once the transport is known.
	}
	for lane := range r.plan.Connections {
		var out, in block
		for _, lanes := range r.links {
			switch {
			case lanes == nil:
				continue
			case r.plan.API == Buffers:
				out, err = r.registeredBlock(r.plan.MaxSize)
				if err != nil {
					return err
				}
				in, err = r.registeredBlock(r.plan.MaxSize)
				if err != nil {
					return err
				}
			case out.bytes == nil:
				out, in = plainBlock(r.plan.MaxSize), plainBlock(r.plan.MaxSize)
			}
			lanes[lane].out, lanes[lane].in = out, in
		}
	}
	return nil
}

func (b block) first(size int) block {
	b.bytes = b.bytes[:size]
	return b
}

// slice returns a new reference to a registered block.
func (b block) slice() conn.Buffer { return b.buffer.Slice(0, len(b.bytes)) }

// passSlice gives call a new reference to b, and releases that if call fails.
func (b block) passSlice(call func(conn.Buffer) error) error {
	part := b.slice()
	err := call(part)
	if err != nil {
		_ = part.Release()
	}
	return err
}
