package main

import (
	"encoding/binary"
	"hash/crc64"
)

// The table is an array of slots, and a key may be in only one. A slot holds a
// checksum of the rest, the sizes of the key and the value, and then those.
//
// A Get that meets a store may see parts of two entries, in any order. The checksum
// shows that.
const (
	slotSize = 1024
	slotHead = 8 + 2 + 2
	maxEntry = slotSize - slotHead // It bounds a key and its value together.
)

var crc = crc64.MakeTable(crc64.ECMA)

// offsetOf returns where the key's slot starts.
func offsetOf(key []byte, tableSize int) int {
	return int(crc64.Checksum(key, crc)%uint64(tableSize/slotSize)) * slotSize
}

func encode(slot, key, value []byte) {
	binary.LittleEndian.PutUint16(slot[8:], uint16(len(key)))
	binary.LittleEndian.PutUint16(slot[10:], uint16(len(value)))
	n := slotHead + copy(slot[slotHead:], key)
	n += copy(slot[n:], value)
	clear(slot[n:])
	binary.LittleEndian.PutUint64(slot, crc64.Checksum(slot[8:], crc))
}

// decode reports false for a slot that is unused or torn.
func decode(slot []byte) (key, value []byte, ok bool) {
	keySize, valueSize := int(binary.LittleEndian.Uint16(slot[8:])), int(binary.LittleEndian.Uint16(slot[10:]))
	if binary.LittleEndian.Uint64(slot) != crc64.Checksum(slot[8:], crc) || keySize+valueSize > maxEntry {
		return nil, nil, false
	}
	return slot[slotHead:][:keySize], slot[slotHead+keySize:][:valueSize], true
}
