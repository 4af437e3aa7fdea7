// Package pages gets memory from the kernel that a device may be given: Go's runtime
// will neither move it nor hand it back.
//
// [Map] makes a mapping. [Alloc] is for the application's buffers, of which there may be
// more than the kernel allows a process mappings, so small ones share slabs.
package pages

import (
	"fmt"
	"os"
	"sync"

	"github.com/verbline/verbline/internal/fifo"
)

const (
	// Huge is the size of a transparent huge page on hosts with pages of 4 KiB. A block
	// of this size or more is a mapping of its own.
	Huge = 2 << 20

	// A slab doubles the blocks of its size, until slabs are this large. Pages that are
	// not in use cost only addresses.
	maxSlab = 64 << 20
)

// Size is the size of a page. Tests raise it, to stand in for other hosts.
var Size = os.Getpagesize()

// A Block is memory from [Alloc].
type Block struct {
	Bytes []byte
	whole []byte
	slab  *slab
}

// A slab is one mapping, cut into blocks of one size.
type slab struct {
	mem  []byte
	size int
	free [][]byte // Its capacity is the number of blocks.
	open fifo.Node[*slab]
}

// A class is the slabs whose blocks have one size.
type class struct {
	open   fifo.List[*slab] // These have a free block.
	blocks int
}

// An allocator makes at most maxSlabs mappings.
type allocator struct {
	maxSlabs func() int

	mu      sync.Mutex
	classes map[int]*class
	slabs   int
}

// Go's runtime dies when it is refused a mapping, so half are left to it and to others.
var process = allocator{maxSlabs: sync.OnceValue(func() int { return maxMappings() / 2 })}

// Alloc returns n zeroed bytes that start on a page, and share no page with others.
func Alloc(n int) (Block, error) { return process.alloc(n) }

// Free gives the block's pages back to the kernel. Call it once.
func (b Block) Free() { process.free(b) }

func (a *allocator) alloc(n int) (Block, error) {
	size := n
	if n > 0 && n < Huge {
		size = (n + Size - 1) / Size * Size
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	c := a.classes[size]
	if c == nil {
		c = new(class)
	}
	if c.open.Front() == nil {
		if err := a.grow(c, size); err != nil {
			return Block{}, err
		}
	}
	s := c.open.Front().Value
	mem := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	if len(s.free) == 0 {
		s.open.Remove()
	}
	return Block{mem[:n:n], mem, s}, nil
}

func (a *allocator) grow(c *class, size int) (err error) {
	if a.slabs >= a.maxSlabs() {
		return fmt.Errorf("buffers take %d mappings, which is half of what the kernel allows (allocate fewer and slice them, or raise vm.max_map_count)", a.slabs)
	}
	s, blocks := &slab{size: size}, 1
	if size > 0 && size < Huge {
		blocks = min(max(c.blocks, 1), maxSlab/size)
		s.mem, err = mapSmall(blocks * size) // A huge page would keep its free blocks resident.
	} else {
		s.mem, err = Map(size)
	}
	if err != nil {
		return err
	}
	s.free, s.open.Value = make([][]byte, blocks), s
	for i := range blocks {
		s.free[blocks-1-i] = s.mem[i*size:][:size:size]
	}
	if a.classes == nil {
		a.classes = map[int]*class{}
	}
	a.classes[size] = c
	a.slabs++
	c.blocks += blocks
	c.open.Push(&s.open)
	return nil
}

func (a *allocator) free(b Block) {
	s, mem := b.slab, b.whole
	if len(mem) < len(s.mem) {
		discard(mem)
	}
	a.mu.Lock()
	c := a.classes[s.size]
	s.free = append(s.free, mem)
	unused := len(s.free) == cap(s.free)
	if unused {
		a.retire(c, s)
	} else if len(s.free) == 1 {
		c.open.Push(&s.open)
	}
	a.mu.Unlock()
	if unused {
		Unmap(s.mem) // This is slow for a large block, so it is done without the lock.
	}
}

func (a *allocator) retire(c *class, s *slab) {
	s.open.Remove()
	a.slabs--
	c.blocks -= cap(s.free)
	if c.blocks == 0 {
		delete(a.classes, s.size)
	}
}
