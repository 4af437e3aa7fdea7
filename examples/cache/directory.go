package main

import (
	"container/list"
	"slices"
	"sync"
)

// A value owns its blocks for as long as it is listed or leased. They are not written
// once it is listed, so a reader never meets a writer.
type value struct {
	key    string
	size   int
	blocks []int
	leases int
	listed *list.Element // It is nil until the value is written, and once it is replaced or evicted.
}

// A directory says which blocks hold which value.
type directory struct {
	mu     sync.Mutex
	free   []int
	values map[string]*value
	byUse  list.List // It holds the listed values, least recently used first.
}

func newDirectory(blocks int) *directory {
	d := &directory{values: map[string]*value{}}
	for block := range blocks {
		d.free = append(d.free, block)
	}
	return d
}

// reserve returns a leased value that is not yet listed. It evicts others to make room.
func (d *directory) reserve(key string, size int) (*value, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	needed := max(size-1, 0)/blockSize + 1 // An empty value takes a block too, which bounds the keys.
	var victims []*value
	for e, room := d.byUse.Front(), len(d.free); room < needed; e = e.Next() {
		if e == nil {
			return nil, errFull
		}
		if v := e.Value.(*value); v.leases == 0 {
			victims, room = append(victims, v), room+len(v.blocks)
		}
	}
	for _, v := range victims {
		d.unlist(v)
	}
	v := &value{key: key, size: size, blocks: slices.Clone(d.free[:needed]), leases: 1}
	d.free = d.free[needed:]
	return v, nil
}

// open leases the value that is listed under key.
func (d *directory) open(key string) (*value, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	v, found := d.values[key]
	if !found {
		return nil, errNotFound
	}
	v.leases++
	d.byUse.MoveToBack(v.listed)
	return v, nil
}

// publish lists a reserved value, in place of any other with its key.
func (d *directory) publish(v *value) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if old, found := d.values[v.key]; found {
		d.unlist(old)
	}
	d.values[v.key], v.listed = v, d.byUse.PushBack(v)
}

// release ends one lease.
func (d *directory) release(v *value) {
	d.mu.Lock()
	defer d.mu.Unlock()
	v.leases--
	d.freeIfUnused(v)
}

func (d *directory) unlist(v *value) {
	delete(d.values, v.key)
	d.byUse.Remove(v.listed)
	v.listed = nil
	d.freeIfUnused(v)
}

func (d *directory) freeIfUnused(v *value) {
	if v.listed == nil && v.leases == 0 {
		d.free = append(d.free, v.blocks...)
	}
}
