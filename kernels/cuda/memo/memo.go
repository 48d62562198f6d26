// Package memo remembers results.
package memo

import "sync"

// Map remembers the successes of a function. Racing callers may each compute a value; none waits for another.
type Map[K comparable, V any] struct {
	// Limit, if set, is the number of values after which all are forgotten.
	Limit int

	mutex  sync.RWMutex
	values map[K]V
}

// Get returns the value for a key, computing it if need be.
func (m *Map[K, V]) Get(key K, compute func() (V, error)) (V, error) {
	m.mutex.RLock()
	value, known := m.values[key]
	m.mutex.RUnlock()
	if known {
		return value, nil
	}
	value, err := compute()
	if err != nil {
		return value, err
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.values == nil || len(m.values) == m.Limit {
		m.values = map[K]V{}
	}
	m.values[key] = value
	return value, nil
}
